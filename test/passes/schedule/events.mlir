// RUN: %diagnose -p mpk-events,mpk-events | filecheck %s
// RUN: %diagnose -p 'mpk-events{coarse=true}' | filecheck %s --check-prefix=COARSE

// CHECK-LABEL: func.func @tile_to_tile(
// CHECK: mpk_task.events producer(@fill) consumer(@use) {
// CHECK-NEXT: mpk_task.event count(1) producers([1:2]) consumers([0:1])
// CHECK-NEXT: mpk_task.event count(1) producers([0:1]) consumers([1:2])
// CHECK-NEXT: }
// CHECK-NEXT: func.return
// COARSE-LABEL: func.func @tile_to_tile(
// COARSE: mpk_task.event count(2) producers([0:2]) consumers([0:2])
// COARSE-LABEL: func.func @equal_needs_share_an_event(
func.func @tile_to_tile() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_task.grid @use shape([2]) {
    %from = mpk_task.view read %a at((d0)[s0] -> (0, 4 - d0 * 4)) : memref<1x4xf32>
    %tile = mpk_tile.load %from : vector<1x4xf32>
  }
  func.return
}

// CHECK-LABEL: func.func @equal_needs_share_an_event(
// CHECK: mpk_task.events producer(@fill) consumer(@use) {
// CHECK-NEXT: mpk_task.event count(2) producers([0:2]) consumers([0:3])
// CHECK-NEXT: }
func.func @equal_needs_share_an_event() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_task.grid @use shape([3]) {
    %from = mpk_task.view read %a at((d0)[s0] -> (0, 2)) : memref<1x4xf32>
    %tile = mpk_tile.load %from : vector<1x4xf32>
  }
  func.return
}

// @refill must follow the reads of @use, and that already puts it after @fill.
// CHECK-LABEL: func.func @implied_waits_are_dropped(
// CHECK: mpk_task.events producer(@fill) consumer(@use)
// CHECK-NOT: producer(@fill)
// CHECK: mpk_task.events producer(@use) consumer(@refill)
// CHECK-NOT: mpk_task.events
// CHECK: func.return
func.func @implied_waits_are_dropped() {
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

// CHECK-LABEL: func.func @a_trip_waits_for_the_last(
// CHECK: mpk_task.events producer(@fill) consumer(@use)
// CHECK: mpk_task.events producer(@use) consumer(@fill)
func.func @a_trip_waits_for_the_last() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.repeat trips(5) {
    mpk_task.grid @fill shape([2]) {
      %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
      %one = mpk_tile.constant 1.0 : vector<1x4xf32>
      mpk_tile.store %one, %to
    }
    mpk_task.grid @use shape([2]) {
      %from = mpk_task.view read %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
      %tile = mpk_tile.load %from : vector<1x4xf32>
    }
  }
  func.return
}

// -----

// CHECK: tasks of @fill conflict with each other, which no event can order
func.func @overlapping_writes() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, 0)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  func.return
}
