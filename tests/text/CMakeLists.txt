quern_test(text quern_text test_support rapidcheck)
quern_fuzzer(jinja fuzz/seeds quern_text)
quern_fuzzer(grammar fuzz/seeds quern_text)
quern_fuzzer(output fuzz/seeds quern_text)

# The Python tests compare this with Jinja2.
add_executable(render_template programs/render_template.cpp)
target_link_libraries(render_template PRIVATE quern_text)

# The Python tests compare this with the jsonschema package.
add_executable(follow_grammar programs/follow_grammar.cpp)
target_link_libraries(follow_grammar PRIVATE quern_text)
