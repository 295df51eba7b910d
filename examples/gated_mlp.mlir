// One block of a Llama-like model: x + down(silu(gate(n)) * up(n)), where n is x's RMSNorm. docs/tutorial.md follows it.
func.func @block(%x: tensor<1x64xbf16>) -> tensor<1x64xbf16> {
  %squares = mpk.map mul %x, %x : tensor<1x64xf32>
  %mean = mpk.mean %squares : tensor<1x1xf32>
  %eps = mpk.constant 1.0e-06 : tensor<f32>
  %spread = mpk.map add %mean, %eps : tensor<1x1xf32>
  %scale = mpk.map rsqrt %spread : tensor<1x1xf32>
  %normed = mpk.map mul %x, %scale : tensor<1x64xbf16>
  %w_gate = mpk.weight ["gate.weight"] : tensor<96x64xbf16>
  %gate = mpk.linear %normed, %w_gate : tensor<1x96xbf16>
  %w_up = mpk.weight ["up.weight"] : tensor<96x64xbf16>
  %up = mpk.linear %normed, %w_up : tensor<1x96xbf16>
  %active = mpk.map silu %gate : tensor<1x96xbf16>
  %hidden = mpk.map mul %active, %up : tensor<1x96xbf16>
  %w_down = mpk.weight ["down.weight"] : tensor<64x96xbf16>
  %down = mpk.linear %hidden, %w_down : tensor<1x64xbf16>
  %y = mpk.map add %x, %down : tensor<1x64xbf16>
  func.return %y : tensor<1x64xbf16>
}
