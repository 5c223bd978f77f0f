// fit_image PATH LEAST_TOKENS MOST_TOKENS writes the pixels that the encoder would see, as PPM.

#include <iostream>

#include "base/files.h"
#include "formats/image.h"

int main(int /*count*/, char** arguments) {
    const quern::Image image = fit_to_cells(quern::decode_image(quern::read_file(arguments[1])),
                                            std::stoi(arguments[2]), std::stoi(arguments[3]));
    std::cout << "P6 " << image.width << ' ' << image.height << " 255\n"
              << std::string(image.rgb.begin(), image.rgb.end());
}
