/* Joins the archive's members into one object whose constructors are adjacent,
 * so that none of the host's runs while process.c has signals blocked. */
SECTIONS { .init_array 0 : { *(.init_array.*) *(.init_array) } }
