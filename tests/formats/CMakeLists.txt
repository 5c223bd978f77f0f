quern_test(formats quern_formats test_support rapidcheck)
quern_fuzzer(gguf fuzz/seeds quern_formats)
quern_fuzzer(exif fuzz/seeds quern_formats)

# The Python tests compare this with Pillow.
add_executable(fit_image programs/fit_image.cpp)
target_link_libraries(fit_image PRIVATE quern_formats)
