// RMSNorm in primitives, then a linear with a bias whose width no tile size divides.
func.func @main(%x: tensor<2x64xbf16>) -> tensor<2x50xbf16> {
  %wide = mpk.map cast %x : tensor<2x64xf32>
  %squares = mpk.map mul %wide, %wide : tensor<2x64xf32>
  %mean = mpk.mean %squares : tensor<2x1xf32>
  %eps = mpk.constant 1.0e-06 : tensor<f32>
  %spread = mpk.map add %mean, %eps : tensor<2x1xf32>
  %scale = mpk.map rsqrt %spread : tensor<2x1xf32>
  %unit = mpk.map mul %wide, %scale : tensor<2x64xf32>
  %narrow = mpk.map cast %unit : tensor<2x64xbf16>
  %gain = mpk.weight ["norm.weight"] : tensor<64xbf16>
  %normed = mpk.map mul %gain, %narrow : tensor<2x64xbf16>
  %w = mpk.weight ["proj.weight"] : tensor<50x64xbf16>
  %b = mpk.weight ["proj.bias"] : tensor<50xbf16>
  %y = mpk.linear %normed, %w, %b : tensor<2x50xbf16>
  func.return %y : tensor<2x50xbf16>
}
