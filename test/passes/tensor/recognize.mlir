// RUN: mpk-opt %s -p mpk-recognize | filecheck %s
// RUN: mpk-opt %S/../../programs/rmsnorm_linear.mlir -p mpk-recognize | filecheck %s --check-prefix=CASTS

// CASTS-LABEL: func.func @main(
// CASTS-NEXT: %[[UNIT:.*]] = mpk.rms_norm %x eps(1.0e-06) : tensor<2x64xbf16>
// CASTS-NEXT: mpk.weight
// CASTS-NEXT: mpk.map mul %gain, %[[UNIT]]

// CHECK-LABEL: func.func @layer_norm_by_division(
// CHECK-NEXT: %[[Y:.*]] = mpk.layer_norm %x eps(0.001)
// CHECK-NEXT: func.return %[[Y]]
func.func @layer_norm_by_division(%x: tensor<2x8xf32>) -> tensor<2x8xf32> {
  %mean = mpk.mean %x : tensor<2x1xf32>
  %centred = mpk.map sub %x, %mean : tensor<2x8xf32>
  %squares = mpk.map mul %centred, %centred : tensor<2x8xf32>
  %variance = mpk.mean %squares : tensor<2x1xf32>
  %eps = mpk.constant 0.001 : tensor<f32>
  %spread = mpk.map add %eps, %variance : tensor<2x1xf32>
  %deviation = mpk.map sqrt %spread : tensor<2x1xf32>
  %y = mpk.map div %centred, %deviation : tensor<2x8xf32>
  func.return %y : tensor<2x8xf32>
}

// CHECK-LABEL: func.func @scaled_by_the_norm_of_another(
// CHECK-NOT: mpk.rms_norm
// CHECK: mpk.map mul %other, %scale
func.func @scaled_by_the_norm_of_another(%x: tensor<2x8xf32>, %other: tensor<2x8xf32>) -> tensor<2x8xf32> {
  %squares = mpk.map mul %x, %x : tensor<2x8xf32>
  %mean = mpk.mean %squares : tensor<2x1xf32>
  %eps = mpk.constant 0.001 : tensor<f32>
  %spread = mpk.map add %mean, %eps : tensor<2x1xf32>
  %scale = mpk.map rsqrt %spread : tensor<2x1xf32>
  %y = mpk.map mul %other, %scale : tensor<2x8xf32>
  func.return %y : tensor<2x8xf32>
}

// CHECK-LABEL: func.func @rope(
// CHECK-NEXT: %[[Y:.*]] = mpk.rope %x, %cos, %sin
// CHECK-NEXT: func.return %[[Y]]
func.func @rope(%x: tensor<1x2x8xf32>, %cos: tensor<8xf32>, %sin: tensor<8xf32>) -> tensor<1x2x8xf32> {
  %front = mpk.slice %x start(0) : tensor<1x2x4xf32>
  %back = mpk.slice %x start(4) : tensor<1x2x4xf32>
  %negated = mpk.map neg %back : tensor<1x2x4xf32>
  %turned = mpk.concat %negated, %front : tensor<1x2x8xf32>
  %straight = mpk.map mul %cos, %x : tensor<1x2x8xf32>
  %crossed = mpk.map mul %turned, %sin : tensor<1x2x8xf32>
  %y = mpk.map add %crossed, %straight : tensor<1x2x8xf32>
  func.return %y : tensor<1x2x8xf32>
}

// CHECK-LABEL: func.func @halves_not_swapped(
// CHECK-NOT: mpk.rope
// CHECK: mpk.map add %crossed, %straight
func.func @halves_not_swapped(%x: tensor<1x2x8xf32>, %cos: tensor<8xf32>, %sin: tensor<8xf32>) -> tensor<1x2x8xf32> {
  %front = mpk.slice %x start(0) : tensor<1x2x4xf32>
  %back = mpk.slice %x start(4) : tensor<1x2x4xf32>
  %negated = mpk.map neg %front : tensor<1x2x4xf32>
  %turned = mpk.concat %negated, %back : tensor<1x2x8xf32>
  %straight = mpk.map mul %cos, %x : tensor<1x2x8xf32>
  %crossed = mpk.map mul %turned, %sin : tensor<1x2x8xf32>
  %y = mpk.map add %crossed, %straight : tensor<1x2x8xf32>
  func.return %y : tensor<1x2x8xf32>
}

// CHECK-LABEL: func.func @silu_and_glu(
// CHECK: %[[SILU:.*]] = mpk.map silu %x
// CHECK-NEXT: %[[GLU:.*]] = mpk.map mul %gate, %other
// CHECK-NEXT: func.return %[[SILU]], %[[GLU]]
func.func @silu_and_glu(%x: tensor<2x8xf32>, %other: tensor<2x8xf32>) -> (tensor<2x8xf32>, tensor<2x8xf32>) {
  %gate = mpk.map sigmoid %x : tensor<2x8xf32>
  %silu = mpk.map mul %gate, %x : tensor<2x8xf32>
  %glu = mpk.map mul %gate, %other : tensor<2x8xf32>
  func.return %silu, %glu : tensor<2x8xf32>, tensor<2x8xf32>
}

// CHECK-LABEL: func.func @reshapes_cancel_but_a_returned_cast_stays(
// CHECK-NEXT: %[[Y:.*]] = mpk.map cast %x : tensor<2x8xf32>
// CHECK-NEXT: func.return %[[Y]]
func.func @reshapes_cancel_but_a_returned_cast_stays(%x: tensor<2x8xbf16>) -> tensor<2x8xf32> {
  %heads = mpk.reshape %x : tensor<2x2x4xbf16>
  %flat = mpk.reshape %heads : tensor<2x8xbf16>
  %y = mpk.map cast %flat : tensor<2x8xf32>
  func.return %y : tensor<2x8xf32>
}

// With no mpk op left, the later passes would take the function for another compiler's.
// CHECK-LABEL: func.func @identity(
// CHECK-NEXT: mpk.map cast %x
func.func @identity(%x: tensor<2x8xbf16>) -> tensor<2x8xbf16> {
  %y = mpk.map cast %x : tensor<2x8xbf16>
  func.return %y : tensor<2x8xbf16>
}
