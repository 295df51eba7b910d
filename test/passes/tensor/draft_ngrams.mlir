// RUN: mpk-opt %S/../../programs/decoder.mlir -p 'mpk-draft-ngrams{tokens=3 longest=2}' -o %t
// RUN: filecheck %s < %t
// RUN: mpk-opt %t -p mpk-pipeline | filecheck %s --check-prefix=SCHEDULE
// RUN: not mpk-opt %t -p mpk-draft-ngrams 2>&1 | filecheck %s --check-prefix=TWICE
// RUN: sed 's/commit %%drafted, %%kept/commit %%drafted, %%drawn/' %t | not mpk-opt 2>&1 | filecheck %s --check-prefix=UNCHECKED
// RUN: sed 's/segments %%drafted/segments %%batch/' %t | not mpk-opt 2>&1 | filecheck %s --check-prefix=BYPASSED
// RUN: sed 's/drafts(3)/drafts(2)/' %t | not mpk-opt 2>&1 | filecheck %s --check-prefix=ROWS

// CHECK: attributes {mpk.rows = 8 : i64, mpk.requests = 8 : i64}
// CHECK: %batch = mpk_loop.batch
// CHECK-NEXT: %drafted = mpk_loop.look_up %batch drafts(3) longest(2) : !mpk_loop.batch
// CHECK-NEXT: %segments = mpk_loop.segments %drafted
// CHECK: %drawn = mpk_loop.sample %drafted, %logits, %likeliest
// CHECK: %kept = mpk_loop.accept %drafted, %drawn : tensor<?xi32>
// CHECK-NEXT: mpk_loop.commit %drafted, %kept, %ends

// SCHEDULE: mpk_tile.segment_attention
// SCHEDULE: mpk_sched.schedule
// SCHEDULE: mpk_loop.look_up

// TWICE: mpk-draft-ngrams needs a loop of one phase with mpk_loop.segments, and no mpk.requests
// UNCHECKED: mpk_loop.look_up: its phase must commit the tokens of an mpk_loop.accept
// BYPASSED: mpk_loop.look_up: the rest of the phase must take its rows
// ROWS: mpk_loop.look_up: the step's mpk.rows and mpk.requests must be one multiple of 3
