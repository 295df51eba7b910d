// An elementwise custom op, which joins an epilogue, and one that needs whole rows.
func.func @main(%x: tensor<?x64xbf16>) -> tensor<?x48xbf16> attributes {mpk.rows = 2} {
  %w = mpk.weight ["w"] : tensor<48x64xbf16>
  %p = mpk.linear %x, %w : tensor<?x48xbf16>
  %s = mpk.custom square %p {
  ^bb0(%a: vector<1x48xf32>):
    %squares = mpk_tile.map mul %a, %a : vector<1x48xf32>
    mpk.yield %squares
  } : tensor<?x48xbf16>
  %y = mpk.custom below_peak %s {
  ^bb0(%b: vector<1x48xf32>):
    %peak = mpk_tile.max %b : vector<1x48xf32>
    %below = mpk_tile.map sub %b, %peak : vector<1x48xf32>
    mpk.yield %below
  } : tensor<?x48xbf16>
  func.return %y : tensor<?x48xbf16>
}
