// RUN: sed 's/mpk.rows = 2/mpk.rows = 8, mpk.requests = 2/' %S/../../programs/decoder.mlir > %t
// RUN: mpk-opt %t -p 'mpk-fuse,mpk-tile{workers=4 stripes=2}' | filecheck %s

// All rows' keys and values reach the cache before any row attends.
// CHECK: mpk_task.grid @append shape([8, 1]) {
// CHECK:   %[[STRIPES:.*]] = mpk_task.view update %[[CACHE:[^ ]*]] at
// CHECK:   mpk_task.view write %[[QUERIES:[^ ]*]] at
// CHECK:   mpk_tile.append %{{.*}}, %{{.*}}, %[[STRIPES]],

// The segments are known only at run time, so each worker has one task, and all share the result.
// CHECK: mpk_task.grid @attention shape([4]) {
// CHECK:   mpk_task.view read %[[QUERIES]] at({{.*}}) : memref<8x32xbf16>
// CHECK:   mpk_task.view read %[[CACHE]] at
// CHECK:   mpk_task.view share %{{.*}} : memref<8x32xbf16>
// CHECK:   mpk_tile.segment_attention

// Only the requests' rows go through the head.
// CHECK: mpk_task.grid @head
// CHECK:   mpk_tile.matmul {{.*}} : vector<2x12xf32>
