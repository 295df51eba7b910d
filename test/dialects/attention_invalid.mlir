// RUN: %diagnose | filecheck %s

// CHECK: mpk.attention: window must be positive, not 0
func.func @window(%x: tensor<1x1x16xbf16>, %at: tensor<1xi32>) -> tensor<1x1x16xbf16> {
  %cache = mpk.cache ["cache"] : !mpk.cache<1, 16>
  %y = mpk.attention %x, %x, %x, %cache, %at, %at scale(1.0) window(0) : tensor<1x1x16xbf16>
  func.return %y : tensor<1x1x16xbf16>
}

// -----

// CHECK: mpk.attention: softcap must be positive, not -2.0
func.func @softcap(%x: tensor<1x1x16xbf16>, %at: tensor<1xi32>) -> tensor<1x1x16xbf16> {
  %cache = mpk.cache ["cache"] : !mpk.cache<1, 16>
  %y = mpk.attention %x, %x, %x, %cache, %at, %at scale(1.0) softcap(-2.0) : tensor<1x1x16xbf16>
  func.return %y : tensor<1x1x16xbf16>
}

// -----

// CHECK: mpk.rope: width must be from 2 to 16, not 32
func.func @width(%x: tensor<1x16xbf16>, %table: tensor<32xf32>) -> tensor<1x16xbf16> {
  %y = mpk.rope %x, %table, %table width(32) : tensor<1x16xbf16>
  func.return %y : tensor<1x16xbf16>
}
