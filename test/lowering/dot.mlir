// RUN: mpk-opt %S/../programs/residual_layers.mlir -p 'mpk-fuse,mpk-roll,mpk-tile{workers=2},mpk-pipeline' -t dot | filecheck %s
// RUN: mpk-opt %s -t dot --verify-diagnostics | filecheck %s --check-prefix=EARLY
// RUN: mpk-opt %s -p mpk-tile -t dot --verify-diagnostics | filecheck %s --check-prefix=LARGE

// CHECK: digraph tasks {
// CHECK: trips" task{{[0-9]+}}_0 [label=0] task{{[0-9]+}}_1 [label=1] }
// CHECK: [shape=circle, style=filled, fillcolor=orange, label=2]
// CHECK: [style=dashed, constraint=false]

// EARLY: a picture is drawn from tasks; run mpk-tile and mpk-events first
// LARGE: a picture holds at most 256 tasks
func.func @f(%x: tensor<1x2048xbf16>, %w: tensor<2048x2048xbf16>) -> tensor<1x2048xbf16> {
  %a = mpk.linear %x, %w : tensor<1x2048xbf16>
  %b = mpk.linear %a, %w : tensor<1x2048xbf16>
  %c = mpk.linear %b, %w : tensor<1x2048xbf16>
  func.return %c : tensor<1x2048xbf16>
}
