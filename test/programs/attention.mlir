func.func @main(%q: tensor<2x4x16xbf16>, %k: tensor<2x2x16xbf16>, %v: tensor<2x2x16xbf16>,
                %positions: tensor<2xi32>, %slots: tensor<2xi32>) -> tensor<2x4x16xbf16> {
  %cache = mpk.cache ["cache"] : !mpk.cache<2, 16>
  %y = mpk.attention %q, %k, %v, %cache, %positions, %slots scale(0.5) : tensor<2x4x16xbf16>
  func.return %y : tensor<2x4x16xbf16>
}
