// Four layers written out, for mpk-roll. Each updates the residual in place.
func.func @main(%h0: tensor<1x32xbf16>) -> tensor<1x32xbf16> {
  %w_up0 = mpk.weight ["layers.0.up.weight"] : tensor<48x32xbf16>
  %up0 = mpk.linear %h0, %w_up0 : tensor<1x48xbf16>
  %active0 = mpk.map tanh %up0 : tensor<1x48xbf16>
  %w_down0 = mpk.weight ["layers.0.down.weight"] : tensor<32x48xbf16>
  %down0 = mpk.linear %active0, %w_down0 : tensor<1x32xbf16>
  %h1 = mpk.map add %h0, %down0 : tensor<1x32xbf16>
  %w_up1 = mpk.weight ["layers.1.up.weight"] : tensor<48x32xbf16>
  %up1 = mpk.linear %h1, %w_up1 : tensor<1x48xbf16>
  %active1 = mpk.map tanh %up1 : tensor<1x48xbf16>
  %w_down1 = mpk.weight ["layers.1.down.weight"] : tensor<32x48xbf16>
  %down1 = mpk.linear %active1, %w_down1 : tensor<1x32xbf16>
  %h2 = mpk.map add %h1, %down1 : tensor<1x32xbf16>
  %w_up2 = mpk.weight ["layers.2.up.weight"] : tensor<48x32xbf16>
  %up2 = mpk.linear %h2, %w_up2 : tensor<1x48xbf16>
  %active2 = mpk.map tanh %up2 : tensor<1x48xbf16>
  %w_down2 = mpk.weight ["layers.2.down.weight"] : tensor<32x48xbf16>
  %down2 = mpk.linear %active2, %w_down2 : tensor<1x32xbf16>
  %h3 = mpk.map add %h2, %down2 : tensor<1x32xbf16>
  %w_up3 = mpk.weight ["layers.3.up.weight"] : tensor<48x32xbf16>
  %up3 = mpk.linear %h3, %w_up3 : tensor<1x48xbf16>
  %active3 = mpk.map tanh %up3 : tensor<1x48xbf16>
  %w_down3 = mpk.weight ["layers.3.down.weight"] : tensor<32x48xbf16>
  %down3 = mpk.linear %active3, %w_down3 : tensor<1x32xbf16>
  %h4 = mpk.map add %h3, %down3 : tensor<1x32xbf16>
  func.return %h4 : tensor<1x32xbf16>
}
