// The gate's section.
