// RUN: mpk-opt %s -p 'mpk-encode-weights{format=fp8}' | filecheck %s
// RUN: not mpk-opt %s -p 'mpk-encode-weights{format=zip}' 2>&1 | filecheck %s --check-prefix=UNKNOWN

// UNKNOWN: unknown weight format 'zip'; choose from

// CHECK-LABEL: func.func @tied(
// CHECK-DAG: %[[ENCODED:.*]] = mpk.weight ["embed"] encoding(fp8) :
// CHECK-DAG: %[[PLAIN:.*]] = mpk.weight ["embed"] :
// CHECK: %[[X:.*]] = mpk.gather %[[PLAIN]], %tokens
// CHECK: mpk.linear %[[X]], %[[ENCODED]]
func.func @tied(%tokens: tensor<1xi32>) -> tensor<1x16xbf16> {
  %w = mpk.weight ["embed"] : tensor<16x8xbf16>
  %x = mpk.gather %w, %tokens : tensor<1x8xbf16>
  %y = mpk.linear %x, %w : tensor<1x16xbf16>
  func.return %y : tensor<1x16xbf16>
}
