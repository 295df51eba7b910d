// Attention has four tasks here. Claiming them pays only if a worker would get more than two.
// RUN: mpk-opt %s -p 'mpk-tile{stripes=1 batched=true},mpk-events' -o %t
// RUN: mpk-opt %t -p 'mpk-schedule{workers=2}' | filecheck %s --check-prefix=TWO
// RUN: mpk-opt %t -p 'mpk-schedule{workers=1}' | filecheck %s --check-prefix=FOUR

// TWO: mpk_sched.run @attention first(0)
// TWO-NOT: dynamic

// FOUR: mpk_sched.run @attention first(0) dynamic
func.func @main(%q: tensor<2x4x16xbf16>, %k: tensor<2x2x16xbf16>, %v: tensor<2x2x16xbf16>,
                %positions: tensor<2xi32>, %slots: tensor<2xi32>) -> tensor<2x8xbf16> {
  %cache = mpk.cache ["cache"] : !mpk.cache<2, 16>
  %heads = mpk.attention %q, %k, %v, %cache, %positions, %slots scale(0.25) : tensor<2x4x16xbf16>
  %x = mpk.reshape %heads : tensor<2x64xbf16>
  %w = mpk.weight ["out.weight"] : tensor<8x64xbf16>
  %y = mpk.linear %x, %w : tensor<2x8xbf16>
  func.return %y : tensor<2x8xbf16>
}
