// RUN: mpk-opt %s -p mpk-fuse,mpk-roll | filecheck %s

// CHECK-LABEL: func.func @numbered(
// CHECK-NEXT: %[[LAST:.*]] = mpk.repeat %h0 trips(3) {
// CHECK-NEXT: ^{{.*}}(%[[H:.*]]: tensor<1x8xbf16>):
// CHECK-NEXT:   %[[NEXT:.*]] = mpk.fused {
// CHECK-NEXT:     %[[W:.*]] = mpk.weight ["layers.{}.fc2"] first(1) step(2)
// CHECK-NEXT:     mpk.linear %[[H]], %[[W]]
// CHECK:        mpk.yield %[[NEXT]]
// CHECK: mpk.weight ["head"]
// CHECK-NEXT: mpk.linear %[[LAST]],
func.func @numbered(%h0: tensor<1x8xbf16>) -> (tensor<1x8xbf16>) {
  %w0 = mpk.weight ["layers.1.fc2"] : tensor<8x8xbf16>
  %h1 = mpk.linear %h0, %w0 : tensor<1x8xbf16>
  %w1 = mpk.weight ["layers.3.fc2"] : tensor<8x8xbf16>
  %h2 = mpk.linear %h1, %w1 : tensor<1x8xbf16>
  %w2 = mpk.weight ["layers.5.fc2"] : tensor<8x8xbf16>
  %h3 = mpk.linear %h2, %w2 : tensor<1x8xbf16>
  %w3 = mpk.weight ["head"] : tensor<8x8xbf16>
  %h4 = mpk.linear %h3, %w3 : tensor<1x8xbf16>
  func.return %h4 : tensor<1x8xbf16>
}

// CHECK-LABEL: func.func @shared_weight(
// CHECK-NEXT: mpk.repeat %h0 trips(2) {
// CHECK: mpk.weight ["w"] : tensor
func.func @shared_weight(%h0: tensor<1x8xbf16>) -> (tensor<1x8xbf16>) {
  %w0 = mpk.weight ["w"] : tensor<8x8xbf16>
  %h1 = mpk.linear %h0, %w0 : tensor<1x8xbf16>
  %w1 = mpk.weight ["w"] : tensor<8x8xbf16>
  %h2 = mpk.linear %h1, %w1 : tensor<1x8xbf16>
  func.return %h2 : tensor<1x8xbf16>
}

// CHECK-LABEL: func.func @descending(
// CHECK-NOT: mpk.repeat
// CHECK: func.return
func.func @descending(%h0: tensor<1x8xbf16>) -> (tensor<1x8xbf16>) {
  %w0 = mpk.weight ["layers.1"] : tensor<8x8xbf16>
  %h1 = mpk.linear %h0, %w0 : tensor<1x8xbf16>
  %w1 = mpk.weight ["layers.0"] : tensor<8x8xbf16>
  %h2 = mpk.linear %h1, %w1 : tensor<1x8xbf16>
  func.return %h2 : tensor<1x8xbf16>
}

// CHECK-LABEL: func.func @inner_value_is_returned(
// CHECK-NOT: mpk.repeat
// CHECK: func.return
func.func @inner_value_is_returned(%h0: tensor<1x8xbf16>) -> (tensor<1x8xbf16>, tensor<1x8xbf16>) {
  %w0 = mpk.weight ["layers.0"] : tensor<8x8xbf16>
  %h1 = mpk.linear %h0, %w0 : tensor<1x8xbf16>
  %w1 = mpk.weight ["layers.1"] : tensor<8x8xbf16>
  %h2 = mpk.linear %h1, %w1 : tensor<1x8xbf16>
  func.return %h1, %h2 : tensor<1x8xbf16>, tensor<1x8xbf16>
}
