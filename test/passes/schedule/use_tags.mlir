// RUN: mpk-opt %s -p mpk-events,mpk-schedule,mpk-use-tags,mpk-verify-schedule | filecheck %s
// RUN: mpk-opt %s -p 'mpk-events,mpk-schedule,mpk-use-tags{enabled=false}' | filecheck %s --check-prefix=OFF

// OFF-NOT: mpk_sched.tag
// OFF: mpk_sched.signal counter producer(@fill) consumer(@use)
// OFF-NOT: signal tags

// No data flows from @use to @refill, so that event keeps its counter.
// CHECK-LABEL: func.func @data_is_its_own_signal(
// CHECK: mpk_sched.tag %a
// CHECK-NEXT: mpk_sched.signal tags producer(@fill) consumer(@use)
// CHECK-NEXT: mpk_sched.signal counter producer(@use) consumer(@refill)
func.func @data_is_its_own_signal() {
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
  mpk_task.grid @refill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  func.return
}

// CHECK-LABEL: func.func @a_result_that_is_read_keeps_all_counters(
// CHECK: mpk_sched.schedule
// CHECK-NEXT: mpk_sched.signal counter producer(@fill) consumer(@relay)
// CHECK-NEXT: mpk_sched.signal counter producer(@relay) consumer(@use)
func.func @a_result_that_is_read_keeps_all_counters() {
  %a = mpk_task.alloc : memref<1x8xf32>
  %b = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_task.grid @relay shape([2]) {
    %from = mpk_task.view read %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %to = mpk_task.view write %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %tile = mpk_tile.load %from : vector<1x4xf32>
    mpk_tile.store %tile, %to
  }
  mpk_task.grid @use shape([2]) {
    %from = mpk_task.view read %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %tile = mpk_tile.load %from : vector<1x4xf32>
  }
  %y = mpk_task.result %b : tensor<1x8xf32>
  func.return
}

// CHECK-LABEL: func.func @partly_written(
// CHECK: mpk_sched.schedule
// CHECK-NEXT: mpk_sched.signal counter
func.func @partly_written() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([1]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_task.grid @use shape([1]) {
    %from = mpk_task.view read %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %tile = mpk_tile.load %from : vector<1x4xf32>
  }
  func.return
}

// CHECK-LABEL: func.func @partly_read_between_writes(
// CHECK: mpk_sched.schedule
// CHECK-NEXT: mpk_sched.signal counter
func.func @partly_read_between_writes() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_task.grid @use shape([1]) {
    %from = mpk_task.view read %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %tile = mpk_tile.load %from : vector<1x4xf32>
  }
  mpk_task.grid @refill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  func.return
}
