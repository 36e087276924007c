# Included by a patched llama.cpp, once for each variant of its CPU backend.

# Sets `result` to the Rust target triple of the system that CMake is building for.
function(ggml_ternel_guess_target result)
    set(processor "${CMAKE_SYSTEM_PROCESSOR}")
    if (APPLE AND CMAKE_OSX_ARCHITECTURES)
        set(processor "${CMAKE_OSX_ARCHITECTURES}")
    endif()
    string(TOLOWER "${processor}" processor)
    string(REGEX REPLACE "^arm64$" "aarch64" processor "${processor}")
    string(REGEX REPLACE "^(amd64|x64)$" "x86_64" processor "${processor}")
    set(Linux   "unknown-linux-gnu")
    set(Android "linux-android")
    set(Darwin  "apple-darwin")
    set(Windows "pc-windows-msvc")
    if (MINGW)
        set(Windows "pc-windows-gnu")
    endif()
    if (NOT processor MATCHES "^(aarch64|x86_64)$" OR NOT CMAKE_SYSTEM_NAME MATCHES "^(Linux|Android|Darwin|Windows)$")
        message(FATAL_ERROR "Set GGML_TERNEL_TARGET to the Rust target triple of ${CMAKE_SYSTEM_NAME} on ${processor}")
    endif()
    set(${result} "${processor}-${${CMAKE_SYSTEM_NAME}}" PARENT_SCOPE)
endfunction()

# Builds Ternel's static library without ggml's symbol names, and links it into `target`.
function(ggml_add_ternel target)
    get_filename_component(root "${GGML_TERNEL_DIR}" ABSOLUTE)
    set(GGML_TERNEL_TARGET "" CACHE STRING "ggml: the Rust target triple of a cross build")
    set(triple "${GGML_TERNEL_TARGET}")
    if (NOT triple AND (CMAKE_CROSSCOMPILING OR (APPLE AND CMAKE_OSX_ARCHITECTURES)))
        ggml_ternel_guess_target(triple)
    endif()
    set(target_directory "${CMAKE_BINARY_DIR}/ternel")
    set(output "${target_directory}")
    set(cross  "")
    if (triple)
        set(output "${target_directory}/${triple}")
        set(cross  --target "${triple}")
    endif()
    set(library "${output}/release/${CMAKE_STATIC_LIBRARY_PREFIX}ternel${CMAKE_STATIC_LIBRARY_SUFFIX}")

    if (NOT TARGET ggml-ternel)
        find_program(GGML_TERNEL_CARGO cargo HINTS "$ENV{HOME}/.cargo/bin")
        if (NOT GGML_TERNEL_CARGO)
            message(FATAL_ERROR "GGML_TERNEL needs cargo, Rust's build tool")
        endif()
        add_custom_target(ggml-ternel
            COMMAND "${GGML_TERNEL_CARGO}" rustc --quiet --release --locked --lib --crate-type staticlib
                    --no-default-features --manifest-path "${root}/Cargo.toml" --target-dir "${target_directory}" ${cross}
            BYPRODUCTS "${library}"
            COMMENT "Building Ternel"
            VERBATIM)
    endif()

    add_dependencies          (${target} ggml-ternel)
    target_sources            (${target} PRIVATE "${root}/patches/ggml-ternel.c")
    target_include_directories(${target} PRIVATE "${root}/patches")
    target_compile_definitions(${target} PRIVATE GGML_USE_TERNEL)
    target_link_libraries     (${target} PRIVATE "${library}" ${CMAKE_DL_LIBS})
    if (CMAKE_SYSTEM_NAME STREQUAL "Linux")
        # Keeps Rust's standard library out of a shared backend's exports.
        target_link_options(${target} PRIVATE "LINKER:--exclude-libs,libternel.a")
    endif()
endfunction()
