"""A request's strings are read as the cells of the files that the loader read."""

import json
import uuid

import pandas as pd
import pytest

import keyrow as kr
from tests.data.batches import hashed, rows_of

CSV_CELLS = ["", " ", " 7 ", "7,0", "\xa0é", "1E+15", "1,5", "1.234", "NA", "1,5|2,5", "[1,5; 2]"]


@pytest.mark.parametrize("decimal", [".", ","])
@pytest.mark.parametrize("cell", CSV_CELLS)
def test_with_csv_a_string_is_read_as_the_cell_of_a_file(tmp_path, decimal, cell):
    (path := tmp_path / "cell.csv").write_text(f"k\tx\n0\t{cell}\n", "utf-8")
    csv, weighted = kr.Csv("\t", decimal=decimal), kr.IdList(sep="|", weights="x")
    for kind in kr.Id(keep_keys=True), kr.Float(0), kr.Int(0), weighted, kr.FloatList(2, fill=9):
        loader = kr.Loader(path, columns={"x": kind}, batch_size=1, csv=csv, prefetch=0)
        for encode in kr.Encoder({"x": kind}, csv=csv), loader.encoder():
            try:
                [expected] = loader
            except kr.KeyrowError as error:
                with pytest.raises(type(error), match=r"records\[0\]"):
                    encode([{"x": cell}])
            else:
                assert rows_of(encode([{"x": cell}])) == rows_of(expected)


def test_a_loaders_encoder_keeps_the_decimal_mark_that_was_detected(tmp_path):
    (tmp_path / "de.csv").write_text("user;price;click\nann;1,5;1\n")
    (tmp_path / "en.csv").write_text("user,price,click\nann,1.5,1\n")
    columns = {"user": kr.Id(), "price": kr.Float(), "click": kr.Float()}

    def prices(files):
        encode = kr.Loader(tmp_path / files, columns=columns, batch_size=1).encoder("click")
        return encode({"user": ["a"] * 3, "price": [1.125, "1.125", " 1,125"]})["price"].tolist()

    assert prices("de.csv") == [1.125, 1125, 1.125]
    assert prices("en.csv") == [1.125, 1.125, 1125]
    with pytest.raises(ValueError, match=r"records\[1\].*a decimal mark or a thousands mark"):
        prices("*.csv")


def test_a_json_lines_loaders_encoder_leaves_spaces_alone(tmp_path):
    (tmp_path / "log.jsonl").write_text(json.dumps({"user": " ann"}))
    loader = kr.Loader(tmp_path / "log.jsonl", columns={"user": kr.Id()}, batch_size=1)
    [batch] = loader
    assert loader.encoder()([{"user": " ann"}])["user"] == batch["user"] == hashed(" ann")


def test_a_uuid_is_the_text_that_the_files_had(tmp_path):
    user = uuid.UUID(int=2**127 + 10)
    (tmp_path / "log.csv").write_text(f"user,friends\n{user},{user}\n,{user}\n")
    columns = {"user": kr.Id(keep_keys=True), "friends": kr.IdList(keep_keys=True)}
    loader = kr.Loader(tmp_path / "log.csv", columns=columns, batch_size=2)
    records = [{"user": user, "friends": [user]}, {"user": None, "friends": [user, None]}]
    assert rows_of(loader.encoder()(records)) == rows_of(next(iter(loader)))
    assert kr.Encoder(columns)(records)["user.keys"] == [user.bytes, None]


def test_movielens_requests_give_the_rows_that_were_trained_on(real_data):
    folder = real_data / "ml-latest-small"
    movies = kr.JoinFile(folder / "movies.csv", on="movieId", columns={"genres": kr.IdList("|")})
    columns = {"userId": kr.Id(), "movieId": kr.Id(), "rating": kr.Float(), "timestamp": kr.Int()}
    loader = kr.Loader(folder / "ratings.csv", columns=columns, batch_size=500, joins=[movies])
    records = json.loads(pd.read_csv(folder / "ratings.csv", nrows=500).to_json(orient="records"))
    assert rows_of(loader.encoder()(records)) == rows_of(next(iter(loader)))
