// RUN: %diagnose -p mpk-dynamic-rows | filecheck %s

// Every token takes the first one's values.
func.func @main(%x: tensor<11x4xf32>) -> tensor<11x4xf32> {
  %first = mpk.strided %x sizes([11, 4]) strides([0, 1]) offset(0) : tensor<11x4xf32>
  func.return %first : tensor<11x4xf32>
}
// CHECK: mpk.strided cannot take any number of rows: it mixes the values of different tokens

// -----

// A row reaches into the next token's.
func.func @main(%x: tensor<11x2x4xf32>) -> tensor<11x4xf32> {
  %heads = mpk.strided %x sizes([2, 11, 4]) strides([4, 8, 1]) offset(0) : tensor<22x4xf32>
  %copy = mpk.map neg %heads : tensor<22x4xf32>
  %shifted = mpk.strided %copy sizes([44]) strides([1]) offset(2) : tensor<11x4xf32>
  func.return %shifted : tensor<11x4xf32>
}
// CHECK: mpk.strided cannot take any number of rows: it mixes the values of different tokens

// -----

// Rows of [heads, tokens] meet rows of [tokens, heads].
func.func @main(%x: tensor<11x8xf32>) -> tensor<22x4xf32> {
  %a = mpk.strided %x sizes([2, 11, 4]) strides([4, 8, 1]) offset(0) : tensor<22x4xf32>
  %b = mpk.strided %x sizes([88]) strides([1]) offset(0) : tensor<22x4xf32>
  %y = mpk.map add %a, %b : tensor<22x4xf32>
  func.return %y : tensor<22x4xf32>
}
// CHECK: mpk.map cannot take any number of rows: it mixes the values of different tokens

// -----

func.func @main(%x: tensor<11x4xf32>) -> tensor<4x1xf32> {
  %columns = mpk.strided %x sizes([4, 11]) strides([1, 4]) offset(0) : tensor<4x11xf32>
  %y = mpk.sum %columns : tensor<4x1xf32>
  func.return %y : tensor<4x1xf32>
}
// CHECK: mpk.sum cannot take any number of rows: it works along the axis of tokens

// -----

func.func @main(%x: tensor<12x4xf32>) -> tensor<12x4xf32> {
  %y = mpk.map neg %x : tensor<12x4xf32>
  func.return %y : tensor<12x4xf32>
}
// CHECK: each argument needs a first axis of 11
