// A whole decode step, with RoPE, and the loop that calls it.
func.func @main(%tokens: tensor<?xi32>, %positions: tensor<?xi32>, %slots: tensor<?xi32>)
    -> (tensor<?x43xf32>, tensor<?xi32>) attributes {mpk.rows = 2} {
  %embeddings = mpk.weight ["embed.weight"] : tensor<43x32xbf16>
  %x = mpk.gather %embeddings, %tokens : tensor<?x32xbf16>
  %last = mpk.repeat %x trips(4) {
  ^bb0(%h: tensor<?x32xbf16>):
    %normed = mpk.rms_norm %h eps(1.0e-06) : tensor<?x32xbf16>
    %w_qkv = mpk.weight ["layers.{}.qkv.weight"] first(0) step(1) : tensor<64x32xbf16>
    %qkv = mpk.linear %normed, %w_qkv : tensor<?x64xbf16>
    %q_flat = mpk.slice %qkv start(0) : tensor<?x32xbf16>
    %k_flat = mpk.slice %qkv start(32) : tensor<?x16xbf16>
    %v_flat = mpk.slice %qkv start(48) : tensor<?x16xbf16>
    %q = mpk.reshape %q_flat : tensor<?x2x16xbf16>
    %k = mpk.reshape %k_flat : tensor<?x1x16xbf16>
    %v = mpk.reshape %v_flat : tensor<?x1x16xbf16>
    %cos_table = mpk.weight ["rope.cos"] : tensor<?x16xf32>
    %sin_table = mpk.weight ["rope.sin"] : tensor<?x16xf32>
    %cos_row = mpk.gather %cos_table, %positions : tensor<?x16xf32>
    %sin_row = mpk.gather %sin_table, %positions : tensor<?x16xf32>
    %cos = mpk.reshape %cos_row : tensor<?x1x16xf32>
    %sin = mpk.reshape %sin_row : tensor<?x1x16xf32>
    %q_turned = mpk.rope %q, %cos, %sin : tensor<?x2x16xbf16>
    %k_turned = mpk.rope %k, %cos, %sin : tensor<?x1x16xbf16>
    %cache = mpk.cache ["cache.{}"] first(0) step(1) : !mpk.cache<1, 16>
    %heads = mpk.attention %q_turned, %k_turned, %v, %cache, %positions, %slots scale(2.0) : tensor<?x2x16xbf16>
    %joined = mpk.reshape %heads : tensor<?x32xbf16>
    %w_out = mpk.weight ["layers.{}.out.weight"] first(0) step(1) : tensor<32x32xbf16>
    %out = mpk.linear %joined, %w_out : tensor<?x32xbf16>
    %next = mpk.map add %h, %out : tensor<?x32xbf16>
    mpk.yield %next
  } : tensor<?x32xbf16>
  %w_head = mpk.weight ["head.weight"] : tensor<43x32xbf16>
  %logits = mpk.linear %last, %w_head : tensor<?x43xf32>
  %chosen = mpk.argmax %logits : tensor<?xi32>
  func.return %logits, %chosen : tensor<?x43xf32>, tensor<?xi32>
}
mpk_loop.serve {
  %pages = mpk_loop.page_table : !mpk_loop.page_table
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
    %segments = mpk_loop.segments %batch : !mpk_loop.segments
    %logits, %likeliest = mpk_loop.call @main %segments, %pages : tensor<?x43xf32>, tensor<?xi32>
    mpk_loop.meet
    %drawn = mpk_loop.sample %batch, %logits, %likeliest : tensor<?xi32>
    %ends = mpk_loop.is_stop %drawn : tensor<?xi1>
    mpk_loop.commit %batch, %drawn, %ends
  }
}
