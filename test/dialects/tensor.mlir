// RUN: %roundtrip
// RUN: mpk-opt %s --print-op-generic | filecheck %s --check-prefix=GENERIC

// CHECK-LABEL: func.func @primitives(
// CHECK-NEXT: %half = mpk.constant 0.5 : tensor<f32>
// CHECK-NEXT: %lowest = mpk.constant -1.0e999 : tensor<f32>
// CHECK-NEXT: %table = mpk.weight ["a.weight", "b \22quoted\22"] transposed : tensor<?x64xbf16>
// CHECK-NEXT: %x = mpk.gather %table, %tokens : tensor<?x64xbf16>
// CHECK-NEXT: %scaled = mpk.map mul %x, %half : tensor<?x64xf32>
// CHECK-NEXT: %mean = mpk.mean %scaled : tensor<?x1xf32>
// CHECK-NEXT: %part = mpk.slice %scaled start(16) : tensor<?x31xf32>
// CHECK-NEXT: %joined = mpk.concat %part, %mean : tensor<?x32xf32>
// CHECK-NEXT: %heads = mpk.reshape %joined : tensor<?x2x16xf32>
// CHECK-NEXT: %best = mpk.argmax %joined : tensor<?xi32>
// GENERIC: %scaled = "mpk.map"(%x, %half) <{function = "mul"}> : (tensor<?x64xbf16>, tensor<f32>) -> tensor<?x64xf32>
func.func @primitives(%tokens: tensor<?xi32>) -> tensor<?xi32> {
  %half = mpk.constant 0.5 : tensor<f32>
  %lowest = mpk.constant -1.0e999 : tensor<f32>
  %table = mpk.weight ["a.weight", "b \"quoted\""] transposed : tensor<?x64xbf16>
  %x = mpk.gather %table, %tokens : tensor<?x64xbf16>
  %scaled = mpk.map mul %x, %half : tensor<?x64xf32>
  %mean = mpk.mean %scaled : tensor<?x1xf32>
  %part = mpk.slice %scaled start(16) : tensor<?x31xf32>
  %joined = mpk.concat %part, %mean : tensor<?x32xf32>
  %heads = mpk.reshape %joined : tensor<?x2x16xf32>
  %best = mpk.argmax %joined : tensor<?xi32>
  func.return %best : tensor<?xi32>
}

// CHECK-LABEL: func.func @attention(
// CHECK-NEXT: %normed = mpk.layer_norm %q eps(1.0e-05) : tensor<1x4x16xbf16>
// CHECK-NEXT: %turned = mpk.rope %normed, %angle, %angle : tensor<1x4x16xbf16>
// CHECK-NEXT: %cache = mpk.cache ["cache.0"] : !mpk.cache<2, 16>
// CHECK-NEXT: %y = mpk.attention %turned, %kv, %kv, %cache, %at, %at scale(0.08838834764831845) : tensor<1x4x16xbf16>
func.func @attention(%q: tensor<1x4x16xbf16>, %kv: tensor<1x2x16xbf16>, %angle: tensor<16xf32>, %at: tensor<1xi32>) {
  %normed = mpk.layer_norm %q eps(1.0e-05) : tensor<1x4x16xbf16>
  %turned = mpk.rope %normed, %angle, %angle : tensor<1x4x16xbf16>
  %cache = mpk.cache ["cache.0"] : !mpk.cache<2, 16>
  %y = mpk.attention %turned, %kv, %kv, %cache, %at, %at scale(0.08838834764831845) : tensor<1x4x16xbf16>
  func.return
}

// CHECK-LABEL: func.func @regions(
// CHECK-NEXT: %last = mpk.repeat %x trips(3) {
// CHECK-NEXT: ^{{.*}}(%h: tensor<?x8xbf16>):
// CHECK-NEXT:   %next = mpk.fused {
// CHECK-NEXT:     %w = mpk.weight ["layers.{}.weight"] first(1) step(2) : tensor<8x8xbf16>
// CHECK-NEXT:     %normed = mpk.rms_norm %h eps(1.0e-06) : tensor<?x8xbf16>
// CHECK-NEXT:     %y = mpk.linear %normed, %w, %bias : tensor<?x8xbf16>
// CHECK-NEXT:     mpk.yield %y
// CHECK-NEXT:   } : tensor<?x8xbf16>
// CHECK-NEXT:   mpk.yield %next
// CHECK-NEXT: } : tensor<?x8xbf16>
// GENERIC: %last = "mpk.repeat"(%x) <{trips = 3 : i64}> ({
func.func @regions(%x: tensor<?x8xbf16>, %bias: tensor<8xf32>) -> tensor<?x8xbf16> {
  %last = mpk.repeat %x trips(3) {
  ^bb0(%h: tensor<?x8xbf16>):
    %next = mpk.fused {
      %w = mpk.weight ["layers.{}.weight"] step(2) first(1) : tensor<8x8xbf16>
      %normed = mpk.rms_norm %h eps(1.0e-06) : tensor<?x8xbf16>
      %y = mpk.linear %normed, %w, %bias : tensor<?x8xbf16>
      mpk.yield %y
    } : tensor<?x8xbf16>
    mpk.yield %next
  } : tensor<?x8xbf16>
  func.return %last : tensor<?x8xbf16>
}
