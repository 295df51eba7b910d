// RUN: %roundtrip
// RUN: mpk-opt %s --print-op-generic | filecheck %s --check-prefix=GENERIC

// CHECK-LABEL: func.func @tasks(
// CHECK-NEXT: %in = mpk_task.argument %x : memref<2x16xf32>
// CHECK-NEXT: %w = mpk_task.weight ["layers.{}.weight"] transposed first(0) step(1) : memref<3x16x16xbf16>
// CHECK-NEXT: %cache = mpk_task.cache ["cache.{}"] first(0) step(1) : memref<3x2x1x4x!mpk_task.stripe<16>>
// CHECK-NEXT: %out = mpk_task.alloc : memref<2x16xf32>
// CHECK-NEXT: mpk_task.repeat trips(3) {
// CHECK-NEXT:   mpk_task.grid @"a name" shape([2, 4]) {
// CHECK-NEXT:     %part = mpk_task.view read %w at((d0, d1)[s0] -> (s0, (d1 * 4), 0)) : memref<1x4x16xbf16>
// CHECK-NEXT:     %stripe = mpk_task.view update %cache at((d0, d1)[s0] -> (s0, d0, 0, d1)) : memref<1x1x1x1x!mpk_task.stripe<16>>
// CHECK-NEXT:     %to = mpk_task.view write %out at((d0, d1)[s0] -> (d0, (d1 * 4))) : memref<1x4xf32>
// CHECK-NEXT:   }
// CHECK-NEXT: }
// CHECK-NEXT: mpk_task.events producer(@"a name") consumer(@"a name") {
// CHECK-NEXT:   mpk_task.event count(3) producers([0:2, 4:5]) consumers([0:8])
// CHECK-NEXT: }
// CHECK-NEXT: %y = mpk_task.result %out : tensor<?x16xf32>
// CHECK-NEXT: func.return %y : tensor<?x16xf32>
// GENERIC: "mpk_task.event"() <{count = 3 : i64, producers = #mpk_task.tasks{{.*}}0:2, 4:5
func.func @tasks(%x: tensor<?x16xf32>) -> tensor<?x16xf32> attributes {mpk.rows = 2} {
  %in = mpk_task.argument %x : memref<2x16xf32>
  %w = mpk_task.weight ["layers.{}.weight"] transposed first(0) step(1) : memref<3x16x16xbf16>
  %cache = mpk_task.cache ["cache.{}"] first(0) step(1) : memref<3x2x1x4x!mpk_task.stripe<16>>
  %out = mpk_task.alloc : memref<2x16xf32>
  mpk_task.repeat trips(3) {
    mpk_task.grid @"a name" shape([2, 4]) {
      %part = mpk_task.view read %w at((d0, d1)[s0] -> (s0, (d1 * 4), 0)) : memref<1x4x16xbf16>
      %stripe = mpk_task.view update %cache at((d0, d1)[s0] -> (s0, d0, 0, d1)) : memref<1x1x1x1x!mpk_task.stripe<16>>
      %to = mpk_task.view write %out at((d0, d1)[s0] -> (d0, (d1 * 4))) : memref<1x4xf32>
    }
  }
  mpk_task.events producer(@"a name") consumer(@"a name") {
    mpk_task.event count(3) producers([0:2, 4:5]) consumers([0:8])
  }
  %y = mpk_task.result %out : tensor<?x16xf32>
  func.return %y : tensor<?x16xf32>
}
