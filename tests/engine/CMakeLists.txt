quern_device_test(engine quern_engine)

# The Python tests compare this with PyTorch.
add_executable(block_logits programs/block_logits.cpp)
target_link_libraries(block_logits PRIVATE quern_engine)
