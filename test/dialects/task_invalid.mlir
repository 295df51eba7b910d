// RUN: %diagnose | filecheck %s

// CHECK: mpk_task.alloc: sizes must be known and positive, but got [?, 4]
func.func @f() {
  %b = mpk_task.alloc : memref<?x4xf32>
  func.return
}

// -----

// CHECK: mpk_task.alloc: has 1000000000000 elements; the limit is
func.func @f() {
  %b = mpk_task.alloc : memref<1000000x1000000xf32>
  func.return
}

// -----

// CHECK: mpk_task.argument: tensor<2x8xbf16> and memref<2x9xbf16> hold different elements
func.func @f(%x: tensor<2x8xbf16>) {
  %b = mpk_task.argument %x : memref<2x9xbf16>
  func.return
}

// -----

// CHECK: mpk_task.argument: the operand must be an argument of the function
func.func @f() {
  %b = mpk_task.alloc : memref<1x16xf32>
  %t = mpk_task.result %b : tensor<1x16xf32>
  %c = mpk_task.argument %t : memref<1x16xf32>
  func.return
}

// -----

// CHECK: mpk_task.result: the operand must come from mpk_task.alloc
func.func @f(%x: tensor<2x8xbf16>) {
  %b = mpk_task.argument %x : memref<2x8xbf16>
  %t = mpk_task.result %b : tensor<2x8xbf16>
  func.return
}

// -----

// CHECK: mpk_task.weight: memref<8xbf16> has too few axes
func.func @f() {
  %b = mpk_task.weight ["w{}"] first(0) step(1) : memref<8xbf16>
  func.return
}

// -----

// CHECK: mpk_task.weight: sizes must be positive, and only a table's rows may be '?', but got [8, ?]
func.func @f() {
  %b = mpk_task.weight ["w"] : memref<8x?xbf16>
  func.return
}

// -----

// CHECK: mpk_task.cache: needs four axes of !mpk_task.stripe, but got memref<1x1x1x1xbf16>
func.func @f() {
  %b = mpk_task.cache ["c"] : memref<1x1x1x1xbf16>
  func.return
}

// -----

// CHECK: mpk_task.cache: needs first and step for its 2 layers
func.func @f() {
  %b = mpk_task.cache ["c"] : memref<2x1x1x1x!mpk_task.stripe<16>>
  func.return
}

// -----

// CHECK: mpk_task.repeat: trips must be positive, not -1
func.func @f() {
  mpk_task.repeat trips(-1) {
    mpk_task.grid @g shape([4]) {
      %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    }
  }
  func.return
}

// -----

// CHECK: mpk_task.repeat: holds only mpk_task.grid, not mpk_task.alloc
func.func @f() {
  mpk_task.repeat trips(2) {
    %b = mpk_task.alloc : memref<1x16xf32>
  }
  func.return
}

// -----

// CHECK: mpk_task.grid: sizes must be positive, but got [2, 0]
func.func @f() {
  mpk_task.grid @g shape([2, 0]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  func.return
}

// -----

// CHECK: mpk_task.grid: has 1000000 tasks; the limit is 8192
func.func @f() {
  mpk_task.grid @g shape([1000, 1000]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  func.return
}

// -----

// CHECK: mpk_task.grid: a task's stores must come last
func.func @f() {
  %b = mpk_task.alloc : memref<1x16xf32>
  mpk_task.grid @g shape([4]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    %v = mpk_task.view write %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    mpk_tile.store %one, %v
    %two = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  func.return
}

// -----

// CHECK: mpk_task.grid: cannot hold mpk_task.alloc
func.func @f() {
  mpk_task.grid @g shape([4]) {
    %b = mpk_task.alloc : memref<1x16xf32>
  }
  func.return
}

// -----

// CHECK: mpk_task.grid: mpk_tile.sum uses a value from outside the grid
func.func @f() {
  %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  mpk_task.grid @g shape([4]) {
    %s = mpk_tile.sum %one : vector<1x4xf32>
  }
  func.return
}

// -----

// CHECK: mpk_task.view: {{.*}}expects parent op 'mpk_task.grid'
func.func @f() {
  %b = mpk_task.alloc : memref<1x16xf32>
  %v = mpk_task.view read %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
  func.return
}

// -----

// CHECK: mpk_task.view: the operand must be a whole buffer
func.func @f() {
  %b = mpk_task.alloc : memref<1x16xf32>
  mpk_task.grid @g shape([4]) {
    %v = mpk_task.view read %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %u = mpk_task.view read %v at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
  }
  func.return
}

// -----

// CHECK: mpk_task.view: this buffer allows read, not 'write'
func.func @f() {
  %b = mpk_task.weight ["w"] : memref<1x16xf32>
  mpk_task.grid @g shape([4]) {
    %v = mpk_task.view write %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
  }
  func.return
}

// -----

// CHECK: mpk_task.view: the map needs 1 dimensions, 1 symbol and 2 results
func.func @f() {
  %b = mpk_task.alloc : memref<1x16xf32>
  mpk_task.grid @g shape([4]) {
    %v = mpk_task.view read %b at((d0)[s0] -> (d0)) : memref<1x4xf32>
  }
  func.return
}

// -----

// CHECK: mpk_task.view: the map may only add, and multiply by constants
func.func @f() {
  %b = mpk_task.alloc : memref<1x16xf32>
  mpk_task.grid @g shape([4]) {
    %v = mpk_task.view read %b at((d0)[s0] -> (0, d0 mod 2)) : memref<1x4xf32>
  }
  func.return
}

// -----

// CHECK: mpk_task.view: the map's constants must be below 2^31
func.func @f() {
  %b = mpk_task.alloc : memref<1x16xf32>
  mpk_task.grid @g shape([4]) {
    %v = mpk_task.view read %b at((d0)[s0] -> (0, d0 * 18446744073709551616)) : memref<1x4xf32>
  }
  func.return
}

// -----

// CHECK: mpk_task.view: memref<1x4xbf16> is no region of memref<1x16xf32>
func.func @f() {
  %b = mpk_task.alloc : memref<1x16xf32>
  mpk_task.grid @g shape([4]) {
    %v = mpk_task.view read %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xbf16>
  }
  func.return
}

// -----

// CHECK: mpk_task.events: there is no grid @missing
func.func @f() {
  mpk_task.grid @g shape([4]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  mpk_task.events producer(@missing) consumer(@g) {
    mpk_task.event count(4) producers([0:4]) consumers([0:4])
  }
  func.return
}

// -----

// CHECK: mpk_task.events: needs ascending ranges within the 4 tasks of @g, not [0:5]
func.func @f() {
  mpk_task.grid @g shape([4]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  mpk_task.events producer(@g) consumer(@g) {
    mpk_task.event count(4) producers([0:5]) consumers([0:4])
  }
  func.return
}

// -----

// CHECK: mpk_task.events: needs ascending ranges within the 4 tasks of @g, not [0:2, 1:3]
func.func @f() {
  mpk_task.grid @g shape([4]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  mpk_task.events producer(@g) consumer(@g) {
    mpk_task.event count(4) producers([0:2, 1:3]) consumers([0:4])
  }
  func.return
}

// -----

// CHECK: mpk_task.view: all tasks must share one region
func.func @f() {
  %b = mpk_task.alloc : memref<1x16xf32>
  mpk_task.grid @g shape([4]) {
    %v = mpk_task.view share %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
  }
  func.return
}
