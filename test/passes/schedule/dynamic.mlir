// RUN: %diagnose -p mpk-verify-schedule | filecheck %s

// Static lists would put each reader behind its writer, but a claimed task can be anywhere.
// CHECK: race on %a[0:1, 0:4]: task 0 of @fill writes it and task 0 of @use reads it, but nothing orders them
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_task.grid @use shape([2]) {
    %from = mpk_task.view read %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %tile = mpk_tile.load %from : vector<1x4xf32>
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.run @fill first(0)
    mpk_sched.run @use first(0) dynamic
  }
  func.return
}

// -----

// CHECK: deadlock: @use waits for @fill, but a task of the dynamic @use can put them on one worker in the other order
func.func @f() {
  %a = mpk_task.alloc : memref<1x4xf32>
  mpk_task.grid @fill shape([1]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, 0)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_task.grid @use shape([1]) {
    %from = mpk_task.view read %a at((d0)[s0] -> (0, 0)) : memref<1x4xf32>
    %tile = mpk_tile.load %from : vector<1x4xf32>
  }
  mpk_task.events producer(@fill) consumer(@use) {
    mpk_task.event count(1) producers([0:1]) consumers([0:1])
  }
  mpk_sched.schedule workers(2) pages(2) in_flight(1) {
    mpk_sched.signal counter producer(@fill) consumer(@use)
    mpk_sched.run @use first(0) dynamic
    mpk_sched.run @fill first(1)
  }
  func.return
}

// -----

// CHECK: no counter orders the trips of the dynamic @fill
func.func @f() {
  %a = mpk_task.alloc : memref<1x4xf32>
  mpk_task.repeat trips(2) {
    mpk_task.grid @fill shape([1]) {
      %to = mpk_task.view write %a at((d0)[s0] -> (0, 0)) : memref<1x4xf32>
      %one = mpk_tile.constant 1.0 : vector<1x4xf32>
      mpk_tile.store %one, %to
    }
  }
  mpk_sched.schedule workers(2) pages(2) in_flight(1) {
    mpk_sched.repeat trips(2) {
      mpk_sched.run @fill first(0) dynamic
    }
  }
  func.return
}

// -----

// CHECK: @use reads %a in place, so it cannot have tags
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xbf16>
  %w = mpk_task.weight ["w"] : memref<8x8xbf16>
  mpk_task.grid @fill shape([1]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, 0)) : memref<1x8xbf16>
    %one = mpk_tile.constant 1.0 : vector<1x8xf32>
    mpk_tile.store %one, %to
  }
  mpk_task.grid @use shape([1]) {
    %x = mpk_task.view read %a at((d0)[s0] -> (0, 0)) : memref<1x8xbf16>
    %rows = mpk_task.view read %w at((d0)[s0] -> (0, 0)) : memref<8x8xbf16>
    %y = mpk_tile.matmul %x, %rows : vector<1x8xf32>
  }
  mpk_sched.schedule workers(2) pages(2) in_flight(1) {
    mpk_sched.tag %a
    mpk_sched.run @fill first(0)
    mpk_sched.run @use first(1)
  }
  func.return
}
