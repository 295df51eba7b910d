// RUN: %diagnose | filecheck %s

// CHECK: mpk_tile.constant: a tile is a matrix of f32, not vector<1x4xbf16>
func.func @f() {
  mpk_task.grid @g shape([1]) {
    %t = mpk_tile.constant 1.0 : vector<1x4xbf16>
  }
  func.return
}

// -----

// CHECK: mpk_tile.load: needs an mpk_task.view read
func.func @f() {
  %b = mpk_task.alloc : memref<1x16xf32>
  mpk_task.grid @g shape([1]) {
    %v = mpk_task.view write %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %t = mpk_tile.load %v : vector<1x4xf32>
  }
  func.return
}

// -----

// CHECK: mpk_tile.load: needs bf16 or f16 or f32 or i1, not i32
func.func @f(%i: tensor<2xi32>) {
  %idx = mpk_task.argument %i : memref<2xi32>
  mpk_task.grid @g shape([1]) {
    %u = mpk_task.view read %idx at((d0)[s0] -> (0)) : memref<2xi32>
    %t = mpk_tile.load %u : vector<1x2xf32>
  }
  func.return
}

// -----

// CHECK: mpk_tile.load: a region of [1, 4] does not fit a tile of [1, 8]
func.func @f() {
  %b = mpk_task.alloc : memref<1x16xf32>
  mpk_task.grid @g shape([1]) {
    %v = mpk_task.view read %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %t = mpk_tile.load %v : vector<1x8xf32>
  }
  func.return
}

// -----

// CHECK: mpk_tile.load: the region memref<2x2x4xf32> is not a matrix
func.func @f() {
  %cube = mpk_task.alloc : memref<2x2x4xf32>
  mpk_task.grid @g shape([1]) {
    %v = mpk_task.view read %cube at((d0)[s0] -> (0, 0, 0)) : memref<2x2x4xf32>
    %t = mpk_tile.load %v : vector<4x4xf32>
  }
  func.return
}

// -----

// CHECK: mpk_tile.gather: the table has 8 columns, but the tile has 4
func.func @f(%i: tensor<2xi32>) {
  %w = mpk_task.weight ["w"] : memref<8x8xbf16>
  %idx = mpk_task.argument %i : memref<2xi32>
  mpk_task.grid @g shape([1]) {
    %v = mpk_task.view read %w at((d0)[s0] -> (0, 0)) : memref<8x8xbf16>
    %u = mpk_task.view read %idx at((d0)[s0] -> (0)) : memref<2xi32>
    %t = mpk_tile.gather %v, %u : vector<2x4xf32>
  }
  func.return
}

// -----

// CHECK: mpk_tile.gather: needs 1 or 3 indices, but got [1, 2]
func.func @f(%i: tensor<2xi32>) {
  %w = mpk_task.weight ["w"] : memref<8x8xbf16>
  %idx = mpk_task.argument %i : memref<2xi32>
  mpk_task.grid @g shape([1]) {
    %v = mpk_task.view read %w at((d0)[s0] -> (0, 0)) : memref<8x8xbf16>
    %u = mpk_task.view read %idx at((d0)[s0] -> (0)) : memref<2xi32>
    %t = mpk_tile.gather %v, %u : vector<3x8xf32>
  }
  func.return
}

// -----

// CHECK: mpk_tile.store: needs an mpk_task.view write
func.func @f() {
  %b = mpk_task.alloc : memref<1x16xf32>
  mpk_task.grid @g shape([1]) {
    %v = mpk_task.view read %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %v
  }
  func.return
}

// -----

// CHECK: mpk_tile.store: a region of [1, 4] does not fit a tile of [2, 4]
func.func @f() {
  %b = mpk_task.alloc : memref<1x16xf32>
  mpk_task.grid @g shape([1]) {
    %v = mpk_task.view write %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %t = mpk_tile.constant 1.0 : vector<2x4xf32>
    mpk_tile.store %t, %v
  }
  func.return
}

// -----

// CHECK: mpk_tile.columns: needs an mpk_task.view
func.func @f() {
  %b = mpk_task.alloc : memref<1x16xf32>
  mpk_task.grid @g shape([1]) {
    %t = mpk_tile.columns %b : vector<1x4xf32>
  }
  func.return
}

// -----

// CHECK: mpk_tile.map: unknown function 'system'
func.func @f() {
  mpk_task.grid @g shape([1]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    %t = mpk_tile.map system %one : vector<1x4xf32>
  }
  func.return
}

// -----

// CHECK: mpk_tile.map: expected a tile of [1, 8], but got [1, 4]
func.func @f() {
  mpk_task.grid @g shape([1]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    %t = mpk_tile.map neg %one : vector<1x8xf32>
  }
  func.return
}

// -----

// CHECK: mpk_tile.sum: expected a tile of [1, 4], but got [2, 4]
func.func @f() {
  mpk_task.grid @g shape([1]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    %t = mpk_tile.sum %one : vector<2x4xf32>
  }
  func.return
}

// -----

// CHECK: mpk_tile.rotate_half: needs an even width up to 4, not 3
func.func @f() {
  mpk_task.grid @g shape([1]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    %t = mpk_tile.rotate_half %one width(3) : vector<1x4xf32>
  }
  func.return
}

// -----

// CHECK: mpk_tile.matmul: the input has 4 columns, but a weight has 8
func.func @f() {
  %w = mpk_task.weight ["w"] : memref<8x8xbf16>
  mpk_task.grid @g shape([1]) {
    %v = mpk_task.view read %w at((d0)[s0] -> (0, 0)) : memref<8x8xbf16>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    %t = mpk_tile.matmul %one, %v : vector<1x8xf32>
  }
  func.return
}

// -----

// CHECK: mpk_tile.matmul: needs one result for each weight, but has 1 for 2
func.func @f() {
  %w = mpk_task.weight ["w"] : memref<8x8xbf16>
  mpk_task.grid @g shape([1]) {
    %v = mpk_task.view read %w at((d0)[s0] -> (0, 0)) : memref<8x8xbf16>
    %row = mpk_tile.constant 1.0 : vector<1x8xf32>
    %t = mpk_tile.matmul %row, %v, %v : vector<1x8xf32>
  }
  func.return
}

// -----

// CHECK: mpk_tile.attention: needs a stripe of size 4, not !mpk_task.stripe<16>
func.func @f(%i: tensor<2xi32>) {
  %idx = mpk_task.argument %i : memref<2xi32>
  %cache = mpk_task.cache ["c"] : memref<1x1x1x1x!mpk_task.stripe<16>>
  mpk_task.grid @g shape([1]) {
    %v = mpk_task.view update %cache at((d0)[s0] -> (0, 0, 0, 0)) : memref<1x1x1x1x!mpk_task.stripe<16>>
    %u = mpk_task.view read %idx at((d0)[s0] -> (0)) : memref<1xi32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    %t, %log = mpk_tile.attention %one, %one, %one, %v, %u, %u scale(1.0) : vector<1x4xf32>, vector<1x1xf32>
  }
  func.return
}

// -----

// CHECK: mpk_tile.merge: expected a tile of [1, 1], but got [1, 4]
func.func @f() {
  mpk_task.grid @g shape([1]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    %t = mpk_tile.merge %one, %one : vector<1x4xf32>
  }
  func.return
}

// -----

// CHECK: mpk_tile.argmax: expected a tile of [1, 4], but got [1, 1]
func.func @f() {
  mpk_task.grid @g shape([1]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    %t, %label = mpk_tile.argmax %one, %one : vector<1x1xf32>, vector<1x1xf32>
  }
  func.return
}

// -----

// CHECK: mpk_tile.matmul: the weights' regions must have one size, but are memref<8x8xbf16> and memref<4x8xbf16>
func.func @f() {
  %w = mpk_task.weight ["w"] : memref<8x8xbf16>
  mpk_task.grid @g shape([1]) {
    %all = mpk_task.view read %w at((d0)[s0] -> (0, 0)) : memref<8x8xbf16>
    %half = mpk_task.view read %w at((d0)[s0] -> (0, 0)) : memref<4x8xbf16>
    %row = mpk_tile.constant 1.0 : vector<1x8xf32>
    %t, %u = mpk_tile.matmul %row, %all, %half : vector<1x8xf32>, vector<1x4xf32>
  }
  func.return
}

// -----

// CHECK: mpk_tile.matmul: splits must be 1, 2, 4 or 8, not 3
func.func @f() {
  %w = mpk_task.weight ["w"] : memref<8x64xbf16>
  mpk_task.grid @g shape([4]) {
    %v = mpk_task.view read %w at((d0)[s0] -> (0, 0)) : memref<8x64xbf16>
    %t = mpk_tile.matmul %v, %v splits(3) : vector<8x8xf32>
  }
  func.return
}

// -----

// CHECK: mpk_tile.matmul: part must map a wide task to one of its splits
func.func @f() {
  %w = mpk_task.weight ["w"] : memref<8x64xbf16>
  mpk_task.grid @g shape([4]) {
    %v = mpk_task.view read %w at((d0)[s0] -> (0, 0)) : memref<8x64xbf16>
    %t = mpk_tile.matmul %v, %v splits(2) wide part((d0) -> (d0)) : vector<8x8xf32>
  }
  func.return
}

// -----

// CHECK: mpk_tile.grouped_experts: needs an mpk_task.view share
func.func @f() {
  %x = mpk_task.alloc : memref<4x64xbf16>
  %w = mpk_task.weight ["w"] : memref<2x64x64xbf16>
  %members = mpk_task.alloc : memref<2x32xi32>
  %summaries = mpk_task.alloc : memref<1x8xbf16>
  %y = mpk_task.alloc : memref<8x64xf32>
  mpk_task.grid @g shape([4]) {
    %vx = mpk_task.view read %x at((d0)[s0] -> (0, 0)) : memref<4x64xbf16>
    %vw = mpk_task.view read %w at((d0)[s0] -> (0, 0, 0)) : memref<2x64x64xbf16>
    %vm = mpk_task.view read %members at((d0)[s0] -> (0, 0)) : memref<2x32xi32>
    %vs = mpk_task.view read %summaries at((d0)[s0] -> (0, 0)) : memref<1x8xbf16>
    %vy = mpk_task.view write %y at((d0)[s0] -> (0, 0)) : memref<8x64xf32>
    %s = mpk_tile.load %vs : vector<1x8xf32>
    mpk_tile.grouped_experts %vx, %s, %vm, %vy, %vw {
    ^bb0(%p: vector<1x64xf32>):
      %t = mpk_tile.map silu %p : vector<1x64xf32>
      mpk_tile.yield %t
    }
  }
  func.return
}

// -----

// CHECK: mpk_tile.grouped_experts: cannot hold mpk_tile.sum
func.func @f() {
  %x = mpk_task.alloc : memref<4x64xbf16>
  %w = mpk_task.weight ["w"] : memref<2x64x64xbf16>
  %members = mpk_task.alloc : memref<2x32xi32>
  %summaries = mpk_task.alloc : memref<1x8xbf16>
  %y = mpk_task.alloc : memref<8x64xf32>
  mpk_task.grid @g shape([4]) {
    %vx = mpk_task.view read %x at((d0)[s0] -> (0, 0)) : memref<4x64xbf16>
    %vw = mpk_task.view read %w at((d0)[s0] -> (0, 0, 0)) : memref<2x64x64xbf16>
    %vm = mpk_task.view read %members at((d0)[s0] -> (0, 0)) : memref<2x32xi32>
    %vs = mpk_task.view read %summaries at((d0)[s0] -> (0, 0)) : memref<1x8xbf16>
    %vy = mpk_task.view share %y at((d0)[s0] -> (0, 0)) : memref<8x64xf32>
    %s = mpk_tile.load %vs : vector<1x8xf32>
    mpk_tile.grouped_experts %vx, %s, %vm, %vy, %vw {
    ^bb0(%p: vector<1x64xf32>):
      %t = mpk_tile.sum %p : vector<1x64xf32>
      mpk_tile.yield %t
    }
  }
  func.return
}
