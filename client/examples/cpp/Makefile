# make && build/example [HOST:PORT]
PROTOS ?= ../../../protos
BUILD ?= build

GENERATED := $(patsubst %,$(BUILD)/layaway/v1/%.cc,route.pb generation.pb worker.pb router.pb router.grpc.pb)
CXXFLAGS += -std=c++17 -I$(BUILD) $(shell pkg-config --cflags grpc++ protobuf)
LDLIBS += $(shell pkg-config --libs grpc++ protobuf)

$(BUILD)/example: main.cc $(GENERATED:.cc=.o)
	$(CXX) $(CXXFLAGS) -o $@ $^ $(LDLIBS)

$(GENERATED): $(BUILD)/generated ;

$(BUILD)/generated: $(wildcard $(PROTOS)/layaway/v1/*.proto)
	mkdir -p $(BUILD)
	protoc -I $(PROTOS) --cpp_out=$(BUILD) --grpc_out=$(BUILD) \
		--plugin=protoc-gen-grpc="$$(command -v grpc_cpp_plugin)" $^
	touch $@
