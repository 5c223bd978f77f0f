add_library(quern_device STATIC host_device.cpp host_tiles.cpp kv_tile.cpp plugin.cpp trace.cpp)
target_link_libraries(quern_device PUBLIC quern_base quern_tables PRIVATE ${CMAKE_DL_LIBS})

# The loader is apart, since the back ends that it links are themselves built on quern_device.
file(GLOB group CONFIGURE_DEPENDS group/*.cpp)
add_library(quern_loader STATIC loader.cpp ${group})
target_link_libraries(quern_loader PUBLIC quern_device PRIVATE quern_reference quern_cpu quern_planning)
quern_hot_sources(host_*.cpp kv_tile.cpp)
