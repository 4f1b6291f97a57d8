;; Each table is under the limit, and together they are over it.
(core module $tables (table 60000 funcref) (table 60000 funcref))
(core instance (instantiate $tables))
