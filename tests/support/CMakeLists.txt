# What several suites share.
add_library(test_support STATIC devices.cpp scratch.cpp)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(test_support PUBLIC quern_doctor GTest::gtest)

add_library(test_device_main STATIC device_main.cpp)
target_link_libraries(test_device_main PUBLIC test_support)
