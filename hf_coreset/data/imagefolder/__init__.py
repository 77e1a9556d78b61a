"""Read a directory of image files as a dataset: its rows, their splits and their labels.

`reader.read_image_folder` calls five stages in sequence. Each returns a value and does not modify its arguments.

    Stage                   Module            Supporting modules
    exclude_files           exclusion
    parse_directory_layout  directory_layout  split_directories, name_patterns
    parse_metadata_files    metadata_files    grids, headers, image_index, label_files, cell_values
    infer_splits            split_inference
    infer_labels            label_inference   metadata_columns, label_mapping, label_selection, ambiguity

`output_table` converts the result to Arrow. An image is identified by its path in the `FileTree`. A label file is a
metadata file with a column of image references. docs/datasets.md specifies the rules.
"""
