;; A body for `decide`. It divides by zero if it finds an earlier instance's marks, and else leaves its own.
(local $at i32)
(if (i32.ne (memory.grow (i32.const 15)) (i32.const 1))
  (then (drop (i32.div_u (i32.const 1) (i32.const 0)))))
(local.set $at (i32.const 8192))
(loop $pages
  (drop (i32.div_u (i32.const 1) (i32.eqz (i32.load (local.get $at)))))
  (i32.store (local.get $at) (i32.const 1))
  (local.set $at (i32.add (local.get $at) (i32.const 4096)))
  (br_if $pages (i32.lt_u (local.get $at) (i32.const 0x100000))))
unreachable
