// Results that no op computes: an argument, a slice, a reshape, and one value twice.
func.func @main(%x: tensor<2x32xbf16>)
    -> (tensor<2x32xbf16>, tensor<2x16xbf16>, tensor<2x3x8xbf16>, tensor<2x24xbf16>, tensor<2x24xbf16>) {
  %w = mpk.weight ["proj.weight"] : tensor<24x32xbf16>
  %y = mpk.linear %x, %w : tensor<2x24xbf16>
  %back = mpk.slice %y start(8) : tensor<2x16xbf16>
  %heads = mpk.reshape %y : tensor<2x3x8xbf16>
  func.return %x, %back, %heads, %y, %y
    : tensor<2x32xbf16>, tensor<2x16xbf16>, tensor<2x3x8xbf16>, tensor<2x24xbf16>, tensor<2x24xbf16>
}
