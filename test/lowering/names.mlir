// Names in a file reach the CUDA only as parts of lower-case identifiers: never as code, comments or keywords.
// RUN: mpk-opt %s --split-input-file -p mpk-pipeline -t cuda -o %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix=NEVER < %t

// NEVER-NOT: {{MARK|mark[^_]|[^_a-z]mark}}

// CHECK: struct Buffers
// CHECK: const bf16* {{[a-z_0-9]*mark[a-z_0-9]*}};
// CHECK: __global__
func.func @"f() {} MARK(); //"(%x: tensor<1x8xbf16> {mpk.name = "x; MARK(); int y"})
    -> (tensor<1x8xbf16> {mpk.name = "*/ MARK(); /*"}) {
  %w = mpk.weight ["a\0A#include <MARK>\0A.b\22); MARK(); (\22"] : tensor<8x8xbf16>
  %y = mpk.linear %x, %w : tensor<1x8xbf16>
  func.return %y : tensor<1x8xbf16>
}

// -----

// The two grids differ only in what is taken out of their names.
// CHECK: struct Buffers
// CHECK-NEXT: int_{{[0-9]+}};
// CHECK-NEXT: a_mark_b_{{[0-9]+}};
// CHECK: void run_g_mark_0(
// CHECK: void run_g_mark_1(
func.func @grids() -> tensor<1x4xf32> {
  %int = mpk_task.alloc : memref<1x4xf32>
  %a.MARK-b = mpk_task.alloc : memref<1x4xf32>
  mpk_task.grid @"g() {}\0AMARK(); //" shape([1]) {
    %to = mpk_task.view write %int at((d0)[s0] -> (0, 0)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_task.grid @"g\5C\0AMARK" shape([1]) {
    %from = mpk_task.view read %int at((d0)[s0] -> (0, 0)) : memref<1x4xf32>
    %to = mpk_task.view write %a.MARK-b at((d0)[s0] -> (0, 0)) : memref<1x4xf32>
    %tile = mpk_tile.load %from : vector<1x4xf32>
    mpk_tile.store %tile, %to
  }
  %y = mpk_task.result %a.MARK-b : tensor<1x4xf32>
  func.return %y : tensor<1x4xf32>
}
