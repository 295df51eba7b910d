// No linear takes these ops in: LayerNorm in primitives, a value with two users, and a norm of each head.
func.func @main(%x: tensor<2x48xf32>) -> (tensor<2x48xf32>, tensor<2x3x16xf32>) {
  %mean = mpk.mean %x : tensor<2x1xf32>
  %centred = mpk.map sub %x, %mean : tensor<2x48xf32>
  %normed = mpk.rms_norm %centred eps(1.0e-05) : tensor<2x48xf32>
  %half = mpk.constant 0.5 : tensor<f32>
  %scaled = mpk.map mul %normed, %half : tensor<2x48xf32>
  %y = mpk.map erf %scaled : tensor<2x48xf32>
  %grown = mpk.map exp %scaled : tensor<2x48xf32>
  %heads = mpk.reshape %grown : tensor<2x3x16xf32>
  %z = mpk.rms_norm %heads eps(1.0e-05) : tensor<2x3x16xf32>
  func.return %y, %z : tensor<2x48xf32>, tensor<2x3x16xf32>
}
