// RUN: %diagnose -p mpk-expand | filecheck %s

// CHECK-LABEL: func.func @loop(
// CHECK-NOT: mpk_task.repeat
// CHECK: mpk_task.grid @fill.0 shape([1])
// CHECK-NEXT: write %a at((d0)[s0] -> (0, 0))
// CHECK: mpk_task.grid @fill.1 shape([1])
// CHECK-NEXT: write %a at((d0)[s0] -> (0, 4))
// CHECK: mpk_task.grid @use.t0.0 shape([1])
// CHECK-NEXT: read %a at((d0)[s0] -> (0, 0))
// CHECK: mpk_task.grid @use.t1.1 shape([1])
// CHECK-NEXT: read %a at((d0)[s0] -> (0, 4))
// CHECK: mpk_task.events producer(@use.t0.1) consumer(@use.t1.0) {
// CHECK-NEXT: mpk_task.event count(1) producers([0:1]) consumers([0:1])
// CHECK: mpk_task.events producer(@use.t0.1) consumer(@use.t1.1) {
// CHECK-NOT: mpk_task.events
// CHECK: func.return
func.func @loop() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_task.repeat trips(2) {
    mpk_task.grid @use shape([2]) {
      %from = mpk_task.view read %a at((d0)[s0] -> (0, s0 * 4)) : memref<1x4xf32>
      %tile = mpk_tile.load %from : vector<1x4xf32>
    }
  }
  mpk_task.events producer(@use) consumer(@use) {
    mpk_task.event count(1) producers([1:2]) consumers([0:2])
  }
  func.return
}

// -----

// CHECK: mpk-expand spells out at most 256 tasks, but this program has 257
func.func @large() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @use shape([257]) {
    %from = mpk_task.view read %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %tile = mpk_tile.load %from : vector<1x4xf32>
  }
  func.return
}

// -----

// CHECK: mpk-expand works on tasks: run it after mpk-tile and before mpk-schedule
func.func @scheduled() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.run @fill first(0)
  }
  func.return
}
