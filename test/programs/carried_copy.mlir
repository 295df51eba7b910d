// Every task reads all of %a, so its next value needs a buffer of its own and a copy. %b is updated in place.
func.func @main(%x: tensor<2x32xbf16>) -> tensor<2x32xbf16> {
  %last_a, %last_b = mpk.repeat %x, %x trips(4) {
  ^bb0(%a: tensor<2x32xbf16>, %b: tensor<2x32xbf16>):
    %w = mpk.weight ["layers.{}.mix.weight"] first(1) step(2) : tensor<32x32xbf16>
    %next_a = mpk.linear %a, %w : tensor<2x32xbf16>
    %next_b = mpk.map sub %b, %a : tensor<2x32xbf16>
    mpk.yield %next_a, %next_b
  } : tensor<2x32xbf16>, tensor<2x32xbf16>
  %y = mpk.map add %last_a, %last_b : tensor<2x32xbf16>
  func.return %y : tensor<2x32xbf16>
}
