(core module $table
  (table 0 funcref)
  (func $grow (loop $again (drop (table.grow (ref.null func) (i32.const 1000))) (br $again)))
  (start $grow))
(core instance (instantiate $table))
