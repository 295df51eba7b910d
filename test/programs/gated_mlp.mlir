func.func @main(%x: tensor<?x32xbf16>) -> tensor<?x32xbf16> attributes {mpk.rows = 3} {
  %w_gate = mpk.weight ["gate_proj.weight"] : tensor<72x32xbf16>
  %w_up = mpk.weight ["up_proj.weight"] : tensor<72x32xbf16>
  %w_down = mpk.weight ["down_proj.weight"] transposed : tensor<32x72xbf16>
  %gate = mpk.linear %x, %w_gate : tensor<?x72xbf16>
  %up = mpk.linear %x, %w_up : tensor<?x72xbf16>
  %sigmoid = mpk.map sigmoid %gate : tensor<?x72xbf16>
  %silu = mpk.map mul %gate, %sigmoid : tensor<?x72xbf16>
  %hidden = mpk.map mul %silu, %up : tensor<?x72xbf16>
  %down = mpk.linear %hidden, %w_down : tensor<?x32xbf16>
  %y = mpk.map add %x, %down : tensor<?x32xbf16>
  func.return %y : tensor<?x32xbf16>
}
