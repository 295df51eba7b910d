// An argmax of an argument, and one of a linear whose values are not returned.
func.func @main(%x: tensor<3x70xf32>, %h: tensor<3x32xbf16>) -> (tensor<3xi32>, tensor<3xi32>) {
  %first = mpk.argmax %x : tensor<3xi32>
  %w = mpk.weight ["head.weight"] : tensor<45x32xbf16>
  %logits = mpk.linear %h, %w : tensor<3x45xf32>
  %second = mpk.argmax %logits : tensor<3xi32>
  func.return %first, %second : tensor<3xi32>, tensor<3xi32>
}
