// RUN: %diagnose | filecheck %s

// CHECK: mpk_sched.schedule: workers must be positive, not 0
func.func @f() {
  mpk_task.grid @g shape([4]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  mpk_sched.schedule workers(0) pages(2) in_flight(1) {
    mpk_sched.run @g first(0)
  }
  func.return
}

// -----

// CHECK: mpk_sched.schedule: cannot hold mpk_task.alloc
func.func @f() {
  mpk_task.grid @g shape([4]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  mpk_sched.schedule workers(2) pages(2) in_flight(1) {
    %b = mpk_task.alloc : memref<1x16xf32>
    mpk_sched.run @g first(0)
  }
  func.return
}

// -----

// CHECK: mpk_sched.schedule: there is no grid @missing
func.func @f() {
  mpk_task.grid @g shape([4]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  mpk_sched.schedule workers(2) pages(2) in_flight(1) {
    mpk_sched.run @g first(0)
    mpk_sched.run @missing first(0)
  }
  func.return
}

// -----

// CHECK: mpk_sched.schedule: @g must be run once, but is run 2 times
func.func @f() {
  mpk_task.grid @g shape([4]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  mpk_sched.schedule workers(2) pages(2) in_flight(1) {
    mpk_sched.run @g first(0)
    mpk_sched.run @g first(0)
  }
  func.return
}

// -----

// CHECK: mpk_sched.schedule: @g must be run once, but is run 0 times
func.func @f() {
  %b = mpk_task.alloc : memref<1x16xf32>
  mpk_task.grid @g shape([4]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  mpk_sched.schedule workers(2) pages(2) in_flight(1) {
    mpk_sched.tag %b
  }
  func.return
}

// -----

// CHECK: mpk_sched.schedule: @g has 1 trips, but is run for 3
func.func @f() {
  mpk_task.grid @g shape([4]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  mpk_sched.schedule workers(2) pages(2) in_flight(1) {
    mpk_sched.repeat trips(3) {
      mpk_sched.run @g first(0)
    }
  }
  func.return
}

// -----

// CHECK: mpk_sched.schedule: @g starts on worker 2, but there are 2
func.func @f() {
  mpk_task.grid @g shape([4]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  mpk_sched.schedule workers(2) pages(2) in_flight(1) {
    mpk_sched.run @g first(2)
  }
  func.return
}

// -----

// CHECK: mpk_sched.schedule: there are no events @g -> @g
func.func @f() {
  mpk_task.grid @g shape([4]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  mpk_sched.schedule workers(2) pages(2) in_flight(1) {
    mpk_sched.signal counter producer(@g) consumer(@g)
    mpk_sched.run @g first(0)
  }
  func.return
}

// -----

// CHECK: mpk_sched.signal: the way is counter, tags or order, not 'smoke'
func.func @f() {
  mpk_task.grid @g shape([4]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  mpk_sched.schedule workers(2) pages(2) in_flight(1) {
    mpk_sched.signal smoke producer(@g) consumer(@g)
    mpk_sched.run @g first(0)
  }
  func.return
}

// -----

// CHECK: mpk_sched.tag: only a buffer from mpk_task.alloc can be tagged
func.func @f(%x: tensor<2x8xbf16>) {
  %b = mpk_task.argument %x : memref<2x8xbf16>
  mpk_task.grid @g shape([4]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  mpk_sched.schedule workers(2) pages(2) in_flight(1) {
    mpk_sched.tag %b
    mpk_sched.run @g first(0)
  }
  func.return
}

// -----

// CHECK: mpk_sched.tag: tags fit bf16, f16, f32 and i32, not i1
func.func @f() {
  %b = mpk_task.alloc : memref<1x16xi1>
  mpk_task.grid @g shape([4]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  mpk_sched.schedule workers(2) pages(2) in_flight(1) {
    mpk_sched.tag %b
    mpk_sched.run @g first(0)
  }
  func.return
}

// -----

// CHECK: mpk_sched.tag: a result cannot be tagged
func.func @f() {
  %b = mpk_task.alloc : memref<1x16xf32>
  %y = mpk_task.result %b : tensor<1x16xf32>
  mpk_task.grid @g shape([4]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  mpk_sched.schedule workers(2) pages(2) in_flight(1) {
    mpk_sched.tag %b
    mpk_sched.run @g first(0)
  }
  func.return
}

// -----

// CHECK: mpk_sched.schedule: 2 mpk_task.events join the same grids, @g -> @g
func.func @f() {
  mpk_task.grid @g shape([4]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  mpk_task.events producer(@g) consumer(@g) {
    mpk_task.event count(1) producers([0:1]) consumers([1:2])
  }
  mpk_task.events producer(@g) consumer(@g) {
    mpk_task.event count(1) producers([1:2]) consumers([2:3])
  }
  mpk_sched.schedule workers(2) pages(2) in_flight(1) {
    mpk_sched.run @g first(0)
  }
  func.return
}
