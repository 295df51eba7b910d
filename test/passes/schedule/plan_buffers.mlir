// RUN: mpk-opt %s -p mpk-plan-buffers | filecheck %s

// CHECK-LABEL: func.func @reuse(
// CHECK-NEXT: %[[A:.*]] = mpk_task.alloc
// CHECK-NEXT: %[[B:.*]] = mpk_task.alloc
// CHECK-NEXT: mpk_task.grid @fill
// CHECK-NEXT:   write %[[A]]
// CHECK: mpk_task.grid @third
// CHECK-NEXT:   read %[[B]]
// CHECK-NEXT:   write %[[A]]
// CHECK: mpk_task.grid @use
// CHECK-NEXT:   read %[[A]]
func.func @reuse() {
  %a = mpk_task.alloc : memref<1x8xf32>
  %b = mpk_task.alloc : memref<1x8xf32>
  %c = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_task.grid @second shape([2]) {
    %from = mpk_task.view read %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %to = mpk_task.view write %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %tile = mpk_tile.load %from : vector<1x4xf32>
    mpk_tile.store %tile, %to
  }
  mpk_task.grid @third shape([2]) {
    %from = mpk_task.view read %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %to = mpk_task.view write %c at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %tile = mpk_tile.load %from : vector<1x4xf32>
    mpk_tile.store %tile, %to
  }
  mpk_task.grid @use shape([2]) {
    %from = mpk_task.view read %c at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %tile = mpk_tile.load %from : vector<1x4xf32>
  }
  func.return
}

// CHECK-LABEL: func.func @a_result_is_not_reused(
// CHECK: mpk_task.grid @refill
// CHECK-NEXT:   write %b
func.func @a_result_is_not_reused() {
  %a = mpk_task.alloc : memref<1x8xf32>
  %b = mpk_task.alloc : memref<1x8xf32>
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
    %to = mpk_task.view write %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_task.grid @reuse shape([2]) {
    %from = mpk_task.view read %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %tile = mpk_tile.load %from : vector<1x4xf32>
  }
  %y = mpk_task.result %a : tensor<1x8xf32>
  func.return
}

// CHECK-LABEL: func.func @a_buffer_with_unread_words_is_not_reused(
// CHECK: mpk_task.grid @refill
// CHECK-NEXT:   write %b
func.func @a_buffer_with_unread_words_is_not_reused() {
  %a = mpk_task.alloc : memref<1x8xf32>
  %b = mpk_task.alloc : memref<1x8xf32>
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
    %to = mpk_task.view write %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_task.grid @reuse shape([2]) {
    %from = mpk_task.view read %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %tile = mpk_tile.load %from : vector<1x4xf32>
  }
  func.return
}

// Every trip reads %a again.
// CHECK-LABEL: func.func @a_value_from_before_the_loop_stays_alive(
// CHECK: mpk_task.grid @refill
// CHECK-NEXT:   write %b
func.func @a_value_from_before_the_loop_stays_alive() {
  %a = mpk_task.alloc : memref<1x8xf32>
  %b = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_task.repeat trips(2) {
    mpk_task.grid @use shape([2]) {
      %from = mpk_task.view read %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
      %tile = mpk_tile.load %from : vector<1x4xf32>
    }
    mpk_task.grid @refill shape([2]) {
      %to = mpk_task.view write %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
      %one = mpk_tile.constant 1.0 : vector<1x4xf32>
      mpk_tile.store %one, %to
    }
    mpk_task.grid @reuse shape([2]) {
      %from = mpk_task.view read %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
      %tile = mpk_tile.load %from : vector<1x4xf32>
    }
  }
  func.return
}
