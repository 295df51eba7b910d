// y = (x / sqrt(mean(x^2) + 1e-6) * gain) @ weight^T, for two rows, written in primitives.
// The pipeline finds the norm and makes it the prologue of the linear, so the kernel is one grid of tasks.
//
//   mpk run examples/rmsnorm_linear.mlir --inputs in.safetensors -o out.safetensors
//   mpk-opt examples/rmsnorm_linear.mlir -p mpk-recognize,mpk-fuse
//   mpk-opt examples/rmsnorm_linear.mlir -p mpk-pipeline -t cuda

func.func @rmsnorm_linear(%x: tensor<2x256xbf16> {mpk.name = "x"}) -> (tensor<2x384xbf16> {mpk.name = "y"}) {
  %gain = mpk.weight ["gain"] : tensor<256xbf16>
  %weight = mpk.weight ["weight"] : tensor<384x256xbf16>
  %eps = mpk.constant 1.0e-06 : tensor<f32>

  %squares = mpk.map mul %x, %x : tensor<2x256xf32>
  %mean = mpk.mean %squares : tensor<2x1xf32>
  %shifted = mpk.map add %mean, %eps : tensor<2x1xf32>
  %scale = mpk.map rsqrt %shifted : tensor<2x1xf32>
  %normed = mpk.map mul %x, %scale : tensor<2x256xf32>

  %scaled = mpk.map mul %normed, %gain : tensor<2x256xbf16>
  %y = mpk.linear %scaled, %weight : tensor<2x384xbf16>
  func.return %y : tensor<2x384xbf16>
}
