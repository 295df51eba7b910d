// Values with short lives, for mpk-plan-buffers.
func.func @main(%h0: tensor<1x32xbf16>) -> tensor<1x32xbf16> {
  %a = mpk.weight ["a.weight"] : tensor<32x32xbf16>
  %h1 = mpk.linear %h0, %a : tensor<1x32xbf16>
  %b = mpk.weight ["b.weight"] : tensor<32x32xbf16>
  %h2 = mpk.linear %h1, %b : tensor<1x32xbf16>
  %c = mpk.weight ["c.weight"] : tensor<32x32xbf16>
  %h3 = mpk.linear %h2, %c : tensor<1x32xbf16>
  %d = mpk.weight ["d.weight"] : tensor<32x32xbf16>
  %h4 = mpk.linear %h3, %d : tensor<1x32xbf16>
  %e = mpk.weight ["e.weight"] : tensor<32x32xbf16>
  %h5 = mpk.linear %h4, %e : tensor<1x32xbf16>
  func.return %h5 : tensor<1x32xbf16>
}
