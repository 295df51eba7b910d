// RUN: %roundtrip
// RUN: mpk-opt %s --print-op-generic | filecheck %s --check-prefix=GENERIC

// CHECK-LABEL: func.func @tiles(
// CHECK-NEXT: %numbers = mpk_task.argument %indices : memref<1xi32>
// CHECK-NEXT: %weights = mpk_task.weight ["w"] : memref<16x16xbf16>
// CHECK-NEXT: %cache = mpk_task.cache ["cache"] : memref<1x1x1x1x!mpk_task.stripe<16>>
// CHECK-NEXT: %out = mpk_task.alloc : memref<1x4xi32>
// CHECK-NEXT: mpk_task.grid @all shape([1]) {
// CHECK-NEXT:   %n = mpk_task.view read %numbers at((d0)[s0] -> (0)) : memref<1xi32>
// CHECK-NEXT:   %w = mpk_task.view read %weights at((d0)[s0] -> (0, 0)) : memref<16x16xbf16>
// CHECK-NEXT:   %stripe = mpk_task.view update %cache at((d0)[s0] -> (0, 0, 0, 0)) : memref<1x1x1x1x!mpk_task.stripe<16>>
// CHECK-NEXT:   %to = mpk_task.view write %out at((d0)[s0] -> (0, 0)) : memref<1x4xi32>
// CHECK-NEXT:   %q = mpk_tile.load %w : vector<16x16xf32>
// CHECK-NEXT:   %x = mpk_tile.gather %w, %n : vector<1x16xf32>
// CHECK-NEXT:   %half = mpk_tile.constant 0.5 : vector<1x16xf32>
// CHECK-NEXT:   %scaled = mpk_tile.map mul %x, %half : vector<1x16xf32>
// CHECK-NEXT:   %sums = mpk_tile.sum %scaled : vector<1x16xf32>
// CHECK-NEXT:   %turned = mpk_tile.rotate_half %sums : vector<1x16xf32>
// CHECK-NEXT:   %k, %v = mpk_tile.matmul %turned, %w, %w : vector<1x16xf32>, vector<1x16xf32>
// CHECK-NEXT:   %mean, %log = mpk_tile.attention %q, %k, %v, %stripe, %n, %n scale(0.25) : vector<16x16xf32>, vector<16x1xf32>
// CHECK-NEXT:   %head = mpk_tile.merge %mean, %log : vector<1x16xf32>
// CHECK-NEXT:   %labels = mpk_tile.columns %w : vector<1x16xf32>
// CHECK-NEXT:   %best, %label = mpk_tile.argmax %head, %labels : vector<1x4xf32>, vector<1x4xf32>
// CHECK-NEXT:   mpk_tile.store %label, %to
// CHECK-NEXT: }
// CHECK-NEXT: func.return
// GENERIC: "mpk_tile.store"(%label, %to) : (vector<1x4xf32>, memref<1x4xi32>) -> ()
func.func @tiles(%indices: tensor<1xi32>) {
  %numbers = mpk_task.argument %indices : memref<1xi32>
  %weights = mpk_task.weight ["w"] : memref<16x16xbf16>
  %cache = mpk_task.cache ["cache"] : memref<1x1x1x1x!mpk_task.stripe<16>>
  %out = mpk_task.alloc : memref<1x4xi32>
  mpk_task.grid @all shape([1]) {
    %n = mpk_task.view read %numbers at((d0)[s0] -> (0)) : memref<1xi32>
    %w = mpk_task.view read %weights at((d0)[s0] -> (0, 0)) : memref<16x16xbf16>
    %stripe = mpk_task.view update %cache at((d0)[s0] -> (0, 0, 0, 0)) : memref<1x1x1x1x!mpk_task.stripe<16>>
    %to = mpk_task.view write %out at((d0)[s0] -> (0, 0)) : memref<1x4xi32>
    %q = mpk_tile.load %w : vector<16x16xf32>
    %x = mpk_tile.gather %w, %n : vector<1x16xf32>
    %half = mpk_tile.constant 0.5 : vector<1x16xf32>
    %scaled = mpk_tile.map mul %x, %half : vector<1x16xf32>
    %sums = mpk_tile.sum %scaled : vector<1x16xf32>
    %turned = mpk_tile.rotate_half %sums : vector<1x16xf32>
    %k, %v = mpk_tile.matmul %turned, %w, %w : vector<1x16xf32>, vector<1x16xf32>
    %mean, %log = mpk_tile.attention %q, %k, %v, %stripe, %n, %n scale(0.25) : vector<16x16xf32>, vector<16x1xf32>
    %head = mpk_tile.merge %mean, %log : vector<1x16xf32>
    %labels = mpk_tile.columns %w : vector<1x16xf32>
    %best, %label = mpk_tile.argmax %head, %labels : vector<1x4xf32>, vector<1x4xf32>
    mpk_tile.store %label, %to
  }
  func.return
}
