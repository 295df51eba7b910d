// A composite op and a primitive of whole rows: each row's shares, and their running sum, as top-p sampling needs.
func.func @main(%x: tensor<3x150xf32>) -> tensor<3x150xf32> {
  %half = mpk.constant 0.5 : tensor<f32>
  %scores = mpk.map mul %x, %half : tensor<3x150xf32>
  %shares = mpk.softmax %scores : tensor<3x150xf32>
  %y = mpk.cumsum %shares : tensor<3x150xf32>
  func.return %y : tensor<3x150xf32>
}
