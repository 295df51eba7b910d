// RUN: mpk-opt %s -p 'mpk-fuse,mpk-tile{workers=4 stripes=2}' | filecheck %s
// RUN: mpk-opt %S/../../programs/carried_copy.mlir -p 'mpk-tile{workers=4}' | filecheck %s --check-prefix=COPY
// RUN: %diagnose -p 'mpk-tile{workers=0}' | filecheck %s --check-prefix=NONE

// NONE: mpk-tile: workers and stripes must be positive

// COPY: mpk_task.repeat trips(4) {
// COPY: mpk_task.grid @mix
// COPY-NEXT: read %[[CARRIED:[^ ]*]] at
// COPY: write %[[NEXT:[^ ]*]] at
// COPY: mpk_task.grid @copy
// COPY-NEXT: read %[[NEXT]] at
// COPY-NEXT: write %[[CARRIED]] at

// CHECK-LABEL: func.func @linear_by_columns(
// CHECK-DAG: %[[OUT:.*]] = mpk_task.alloc : memref<2x64xbf16>
// CHECK-DAG: %[[W:.*]] = mpk_task.weight ["up.weight"] : memref<64x32xbf16>
// CHECK: mpk_task.grid @up shape([4]) {
// CHECK-DAG: %[[ROWS:.*]] = mpk_task.view read %[[W]] at({{.*}}d0 * 16{{.*}}) : memref<16x32xbf16>
// CHECK-DAG: %[[TO:.*]] = mpk_task.view write %[[OUT]] at({{.*}}d0 * 16{{.*}}) : memref<2x16xbf16>
// CHECK: mpk_tile.sum
// CHECK: %[[PRODUCT:.*]] = mpk_tile.matmul %{{.*}}, %[[ROWS]]
// CHECK: %[[ACTIVE:.*]] = mpk_tile.map relu %[[PRODUCT]]
// CHECK: mpk_tile.store %[[ACTIVE]], %[[TO]]
// CHECK: %[[Y:.*]] = mpk_task.result %[[OUT]]
// CHECK: func.return %[[Y]]
func.func @linear_by_columns(%x: tensor<?x32xbf16>) -> tensor<?x64xbf16> attributes {mpk.rows = 2} {
  %w = mpk.weight ["up.weight"] : tensor<64x32xbf16>
  %normed = mpk.rms_norm %x eps(0.001) : tensor<?x32xbf16>
  %product = mpk.linear %normed, %w : tensor<?x64xbf16>
  %y = mpk.map relu %product : tensor<?x64xbf16>
  func.return %y : tensor<?x64xbf16>
}

// CHECK-LABEL: func.func @attention_by_head_and_stripe(
// CHECK: %[[CACHE:.*]] = mpk_task.cache ["cache"] : memref<1x1x2x2x!mpk_task.stripe<16>>
// CHECK: mpk_task.grid @attention shape([1, 2, 2]) {
// CHECK:   mpk_task.view update %[[CACHE]]
// CHECK:   mpk_tile.attention
// CHECK: mpk_tile.merge
func.func @attention_by_head_and_stripe(%q: tensor<1x4x16xbf16>, %kv: tensor<1x2x16xbf16>, %at: tensor<1xi32>)
    -> tensor<1x4x16xbf16> {
  %cache = mpk.cache ["cache"] : !mpk.cache<2, 16>
  %y = mpk.attention %q, %kv, %kv, %cache, %at, %at scale(0.25) : tensor<1x4x16xbf16>
  func.return %y : tensor<1x4x16xbf16>
}
