# ggml has the arithmetic, so it alone is worth a slower build.
add_compile_options(-O3)
