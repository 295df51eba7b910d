builtin.module attributes {mpk.target = "h100"} {
  func.func @main(%tokens: tensor<?xi32>, %positions: tensor<?xi32>, %slots: tensor<?xi32>) -> (tensor<?x43xf32>, tensor<?xi32>) attributes {mpk.decode, mpk.rows = 2 : i64} {
    %carried = mpk_task.alloc : memref<2x32xbf16>
    %embed_weight = mpk_task.weight ["embed.weight"] : memref<43x32xbf16>
    %tokens_1 = mpk_task.argument %tokens : memref<2xi32>
    %qkv_out = mpk_task.alloc : memref<2x64xbf16>
    %qkv_weight = mpk_task.weight ["layers.{}.qkv.weight"] first(0) step(1) : memref<4x64x32xbf16>
    %merge_out = mpk_task.alloc : memref<2x32xbf16>
    %rope_cos = mpk_task.weight ["rope.cos"] : memref<?x16xf32>
    %positions_1 = mpk_task.argument %positions : memref<2xi32>
    %rope_sin = mpk_task.weight ["rope.sin"] : memref<?x16xf32>
    %cache = mpk_task.cache ["cache.{}"] first(0) step(1) : memref<4x2x1x2x!mpk_task.stripe<16>>
    %slots_1 = mpk_task.argument %slots : memref<2xi32>
    %stripe_averages = mpk_task.alloc : memref<2x2x2x16xbf16>
    %stripe_weights = mpk_task.alloc : memref<2x2x2x1xf32>
    %out_weight = mpk_task.weight ["layers.{}.out.weight"] first(0) step(1) : memref<4x32x32xbf16>
    %head_out = mpk_task.alloc : memref<2x43xf32>
    %argmax_out = mpk_task.alloc : memref<2x1xi32>
    %head_weight = mpk_task.weight ["head.weight"] : memref<43x32xbf16>
    %best_values = mpk_task.alloc : memref<2x16xf32>
    %best_columns = mpk_task.alloc : memref<2x16xf32>
    mpk_task.grid @gather shape([2, 1]) {
      %0 = mpk_task.view read %embed_weight at((d0, d1)[s0] -> (0, 0)) : memref<43x32xbf16>
      %1 = mpk_task.view read %tokens_1 at((d0, d1)[s0] -> (d0)) : memref<1xi32>
      %2 = mpk_task.view write %carried at((d0, d1)[s0] -> (d0, (d1 * 32))) : memref<1x32xbf16>
      %3 = mpk_tile.gather %0, %1 : vector<1x32xf32>
      mpk_tile.store %3, %2
    }
    mpk_task.repeat trips(4) {
      mpk_task.grid @qkv shape([4]) {
        %4 = mpk_task.view read %carried at((d0)[s0] -> (0, 0)) : memref<2x32xbf16>
        %5 = mpk_task.view read %qkv_weight at((d0)[s0] -> (s0, (d0 * 16), 0)) : memref<1x16x32xbf16>
        %6 = mpk_task.view write %qkv_out at((d0)[s0] -> (0, (d0 * 16))) : memref<2x16xbf16>
        %7 = mpk_tile.load %4 : vector<2x32xf32>
        %8 = mpk_tile.map mul %7, %7 : vector<2x32xf32>
        %9 = mpk_tile.sum %8 : vector<2x32xf32>
        %10 = mpk_tile.constant 0.03125 : vector<2x32xf32>
        %11 = mpk_tile.map mul %9, %10 : vector<2x32xf32>
        %12 = mpk_tile.constant 1.0e-06 : vector<2x32xf32>
        %13 = mpk_tile.map add %11, %12 : vector<2x32xf32>
        %14 = mpk_tile.map rsqrt %13 : vector<2x32xf32>
        %15 = mpk_tile.map mul %7, %14 : vector<2x32xf32>
        %16 = mpk_tile.matmul %15, %5 : vector<2x16xf32>
        mpk_tile.store %16, %6
      }
      mpk_task.grid @attention shape([2, 1, 2]) {
        %17 = mpk_task.view read %qkv_out at((d0, d1, d2)[s0] -> (d0, (d1 * 32))) : memref<1x32xbf16>
        %18 = mpk_task.view read %rope_cos at((d0, d1, d2)[s0] -> (0, 0)) : memref<1x16xf32>
        %19 = mpk_task.view read %positions_1 at((d0, d1, d2)[s0] -> (d0)) : memref<1xi32>
        %20 = mpk_task.view read %rope_sin at((d0, d1, d2)[s0] -> (0, 0)) : memref<1x16xf32>
        %21 = mpk_task.view read %positions_1 at((d0, d1, d2)[s0] -> (d0)) : memref<1xi32>
        %22 = mpk_task.view read %qkv_out at((d0, d1, d2)[s0] -> (d0, 32)) : memref<1x16xbf16>
        %23 = mpk_task.view read %rope_cos at((d0, d1, d2)[s0] -> (0, 0)) : memref<1x16xf32>
        %24 = mpk_task.view read %positions_1 at((d0, d1, d2)[s0] -> (d0)) : memref<1xi32>
        %25 = mpk_task.view read %rope_sin at((d0, d1, d2)[s0] -> (0, 0)) : memref<1x16xf32>
        %26 = mpk_task.view read %positions_1 at((d0, d1, d2)[s0] -> (d0)) : memref<1xi32>
        %27 = mpk_task.view read %qkv_out at((d0, d1, d2)[s0] -> (d0, 48)) : memref<1x16xbf16>
        %28 = mpk_task.view update %cache at((d0, d1, d2)[s0] -> (s0, d0, d1, d2)) : memref<1x1x1x1x!mpk_task.stripe<16>>
        %29 = mpk_task.view read %positions_1 at((d0, d1, d2)[s0] -> (d0)) : memref<1xi32>
        %30 = mpk_task.view read %slots_1 at((d0, d1, d2)[s0] -> (d0)) : memref<1xi32>
        %31 = mpk_task.view write %stripe_averages at((d0, d1, d2)[s0] -> (d0, (d1 * 2), d2, 0)) : memref<1x2x1x16xbf16>
        %32 = mpk_task.view write %stripe_weights at((d0, d1, d2)[s0] -> (d0, (d1 * 2), d2, 0)) : memref<1x2x1x1xf32>
        %33 = mpk_tile.load %17 : vector<2x16xf32>
        %34 = mpk_tile.gather %18, %19 : vector<2x16xf32>
        %35 = mpk_tile.gather %20, %21 : vector<2x16xf32>
        %36 = mpk_tile.load %22 : vector<1x16xf32>
        %37 = mpk_tile.gather %23, %24 : vector<1x16xf32>
        %38 = mpk_tile.gather %25, %26 : vector<1x16xf32>
        %39 = mpk_tile.load %27 : vector<1x16xf32>
        %40 = mpk_tile.rotate_half %33 : vector<2x16xf32>
        %41 = mpk_tile.map mul %33, %34 : vector<2x16xf32>
        %42 = mpk_tile.map mul %40, %35 : vector<2x16xf32>
        %43 = mpk_tile.map add %41, %42 : vector<2x16xf32>
        %44 = mpk_tile.rotate_half %36 : vector<1x16xf32>
        %45 = mpk_tile.map mul %36, %37 : vector<1x16xf32>
        %46 = mpk_tile.map mul %44, %38 : vector<1x16xf32>
        %47 = mpk_tile.map add %45, %46 : vector<1x16xf32>
        %48, %49 = mpk_tile.attention %43, %47, %39, %28, %29, %30 scale(2.0) : vector<2x16xf32>, vector<2x1xf32>
        mpk_tile.store %48, %31
        mpk_tile.store %49, %32
      }
      mpk_task.grid @merge shape([2, 2]) {
        %50 = mpk_task.view read %stripe_averages at((d0, d1)[s0] -> (d0, d1, 0, 0)) : memref<1x1x2x16xbf16>
        %51 = mpk_task.view read %stripe_weights at((d0, d1)[s0] -> (d0, d1, 0, 0)) : memref<1x1x2x1xf32>
        %52 = mpk_task.view write %merge_out at((d0, d1)[s0] -> (d0, (d1 * 16))) : memref<1x16xbf16>
        %53 = mpk_tile.load %50 : vector<2x16xf32>
        %54 = mpk_tile.load %51 : vector<2x1xf32>
        %55 = mpk_tile.merge %53, %54 : vector<1x16xf32>
        mpk_tile.store %55, %52
      }
      mpk_task.grid @out shape([4]) {
        %56 = mpk_task.view read %merge_out at((d0)[s0] -> (0, 0)) : memref<2x32xbf16>
        %57 = mpk_task.view read %out_weight at((d0)[s0] -> (s0, (d0 * 8), 0)) : memref<1x8x32xbf16>
        %58 = mpk_task.view read %carried at((d0)[s0] -> (0, (d0 * 8))) : memref<2x8xbf16>
        %59 = mpk_task.view write %carried at((d0)[s0] -> (0, (d0 * 8))) : memref<2x8xbf16>
        %60 = mpk_tile.load %56 : vector<2x32xf32>
        %61 = mpk_tile.load %58 : vector<2x8xf32>
        %62 = mpk_tile.matmul %60, %57 : vector<2x8xf32>
        %63 = mpk_tile.map add %61, %62 : vector<2x8xf32>
        mpk_tile.store %63, %59
      }
    }
    mpk_task.grid @head shape([4]) {
      %64 = mpk_task.view read %carried at((d0)[s0] -> (0, 0)) : memref<2x32xbf16>
      %65 = mpk_task.view read %head_weight at((d0)[s0] -> ((d0 * 12), 0)) : memref<12x32xbf16>
      %66 = mpk_task.view write %head_out at((d0)[s0] -> (0, (d0 * 12))) : memref<2x12xf32>
      %67 = mpk_task.view write %best_values at((d0)[s0] -> (0, (d0 * 4))) : memref<2x4xf32>
      %68 = mpk_task.view write %best_columns at((d0)[s0] -> (0, (d0 * 4))) : memref<2x4xf32>
      %69 = mpk_tile.load %64 : vector<2x32xf32>
      %70 = mpk_tile.matmul %69, %65 : vector<2x12xf32>
      %71 = mpk_tile.columns %66 : vector<2x12xf32>
      %72, %73 = mpk_tile.argmax %70, %71 : vector<2x4xf32>, vector<2x4xf32>
      mpk_tile.store %70, %66
      mpk_tile.store %72, %67
      mpk_tile.store %73, %68
    }
    mpk_task.grid @argmax shape([1]) {
      %74 = mpk_task.view read %best_values at((d0)[s0] -> (0, 0)) : memref<2x16xf32>
      %75 = mpk_task.view read %best_columns at((d0)[s0] -> (0, 0)) : memref<2x16xf32>
      %76 = mpk_task.view write %argmax_out at((d0)[s0] -> (0, 0)) : memref<2x1xi32>
      %77 = mpk_tile.load %74 : vector<2x16xf32>
      %78 = mpk_tile.load %75 : vector<2x16xf32>
      %79, %80 = mpk_tile.argmax %77, %78 : vector<2x4xf32>, vector<2x4xf32>
      mpk_tile.store %80, %76
    }
    mpk_task.events producer(@gather) consumer(@qkv) {
      mpk_task.event count(2) producers([0:2]) consumers([0:4])
    }
    mpk_task.events producer(@qkv) consumer(@attention) {
      mpk_task.event count(4) producers([0:4]) consumers([0:4])
    }
    mpk_task.events producer(@attention) consumer(@merge) {
      mpk_task.event count(2) producers([0:2]) consumers([0:2])
      mpk_task.event count(2) producers([2:4]) consumers([2:4])
    }
    mpk_task.events producer(@merge) consumer(@out) {
      mpk_task.event count(4) producers([0:4]) consumers([0:4])
    }
    mpk_task.events producer(@out) consumer(@qkv) {
      mpk_task.event count(4) producers([0:4]) consumers([0:4])
    }
    mpk_task.events producer(@out) consumer(@head) {
      mpk_task.event count(4) producers([0:4]) consumers([0:4])
    }
    mpk_task.events producer(@head) consumer(@argmax) {
      mpk_task.event count(4) producers([0:4]) consumers([0:1])
    }
    %81 = mpk_task.result %head_out : tensor<?x43xf32>
    %82 = mpk_task.result %argmax_out : tensor<?xi32>
    func.return %81, %82 : tensor<?x43xf32>, tensor<?xi32>
  }
}

