/* Leaves the Go runtime's constructor for start.c, as a list that ends in NULL. */
SECTIONS {
  .data.rel.ro.gpuring 0 : ALIGN(8) { gr_runtime_constructors = .; *(.runtime_constructors) QUAD(0) }
}
