// A grid's name reaches a picture only as a lower-case identifier.
// RUN: mpk-opt %s -t dot | filecheck %s

// CHECK: subgraph cluster0 { label="a_url_b_mark" task0_0 [label=0] }
func.func @f() -> tensor<1x4xf32> {
  %buffer = mpk_task.alloc : memref<1x4xf32>
  mpk_task.grid @"a\22 URL=<b>\0AMARK\5C" shape([1]) {
    %to = mpk_task.view write %buffer at((d0)[s0] -> (0, 0)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  %y = mpk_task.result %buffer : tensor<1x4xf32>
  func.return %y : tensor<1x4xf32>
}
