// Nobody reads the last columns of %wide, so tags alone would not order their writes from trip to trip.
func.func @main(%x: tensor<1x32xbf16>) -> tensor<1x32xbf16> {
  %last = mpk.repeat %x trips(3) {
  ^bb0(%h: tensor<1x32xbf16>):
    %w_up = mpk.weight ["layers.{}.up.weight"] first(0) step(1) : tensor<48x32xbf16>
    %wide = mpk.linear %h, %w_up : tensor<1x48xbf16>
    %front = mpk.slice %wide start(0) : tensor<1x40xbf16>
    %w_down = mpk.weight ["layers.{}.down.weight"] first(0) step(1) : tensor<32x40xbf16>
    %next = mpk.linear %front, %w_down : tensor<1x32xbf16>
    mpk.yield %next
  } : tensor<1x32xbf16>
  %y = mpk.map neg %last : tensor<1x32xbf16>
  func.return %y : tensor<1x32xbf16>
}
