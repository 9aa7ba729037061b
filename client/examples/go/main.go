// go generate && go mod tidy && go run . [HOST:PORT,...]
package main

//go:generate sh generate.sh

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "layaway/example/gen/layaway/v1"
)

const session = "go-example"

type example struct {
	router   pb.RouterServiceClient
	messages []*pb.Message
}

func main() {
	address := "127.0.0.1:50051"
	if len(os.Args) > 1 {
		address = os.Args[1]
	}
	conn, err := dial(strings.Split(address, ","))
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()

	ctx := context.Background()
	if key := os.Getenv("LAYAWAY_API_KEY"); key != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+key)
	}
	e := &example{router: pb.NewRouterServiceClient(conn)}
	steps := []func(context.Context) error{e.stream, e.cancel, e.handleError, e.saveAndRestore, e.goOn}
	for _, step := range steps {
		if err := step(ctx); err != nil {
			log.Fatal(err)
		}
	}
}

// dial connects to the first of the routers that answers, and to another when that one is lost.
// For all the routers behind one DNS name, dial "dns:///NAME:PORT" with no resolver of your own.
func dial(addresses []string) (*grpc.ClientConn, error) {
	var state resolver.State
	for _, address := range addresses {
		state.Addresses = append(state.Addresses, resolver.Address{Addr: address})
	}
	routers := manual.NewBuilderWithScheme("routers")
	routers.InitialState(state)
	// These names also work in the old gRPC that Debian ships.
	return grpc.Dial("routers:///layaway", grpc.WithResolvers(routers), grpc.WithInsecure())
}

// ask adds a question to the conversation, and returns the request for its answer.
func (e *example) ask(question string) *pb.GenerateRequest {
	e.messages = append(e.messages, &pb.Message{Role: "user", Content: question})
	params := &pb.Params{Temperature: proto.Float64(0), MaxTokens: proto.Int32(32)}
	return &pb.GenerateRequest{Messages: e.messages, Params: params, Session: session}
}

// stream prints a reply. If the router is lost, it asks for the rest, and gives up after 30 tries
// in a row that bring no token.
func (e *example) stream(ctx context.Context) error {
	request := e.ask("What is the capital of France?")
	for tries := 1; ; tries++ {
		received := len(request.ResumeIds)
		err := e.follow(ctx, request)
		if len(request.ResumeIds) > received {
			tries = 0
		}
		reachedRouter := request.ResumeWorker != ""
		if status.Code(err) != codes.Unavailable || !reachedRouter || tries == 30 {
			return err
		}
		if tries > 0 {
			time.Sleep(time.Second)
		}
	}
}

// follow prints one call's part of a reply, and keeps the request ready to be sent again.
func (e *example) follow(ctx context.Context, request *pb.GenerateRequest) error {
	call, err := e.router.Generate(ctx, request)
	if err != nil {
		return err
	}
	hasIds := true
	for {
		response, err := call.Recv()
		if err != nil && !hasIds {
			return fmt.Errorf("an upstream's reply has no ids to resume from: %v", err)
		}
		if err != nil {
			return err
		}
		switch event := response.Event.(type) {
		case *pb.GenerateResponse_Route:
			route := event.Route
			if request.ResumeWorker == "" {
				fmt.Println("worker:", route.Worker)
			}
			// With the ids, these make the rest the same reply, from the worker that has its KV.
			request.Model, request.Params.Seed, request.Time = route.Model, &route.Seed, route.Time
			request.ReasoningEffort, request.ResumeWorker = route.ReasoningEffort, route.Worker
		case *pb.GenerateResponse_Token:
			fmt.Print(event.Token.Text)
			hasIds = hasIds && len(event.Token.Ids) > 0
			request.ResumeIds = append(request.ResumeIds, event.Token.Ids...)
		case *pb.GenerateResponse_Result:
			fmt.Println()
			e.messages = append(e.messages, &pb.Message{Role: "assistant", Content: event.Result.Text})
			return nil
		}
	}
}

func (e *example) cancel(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	endless := &pb.GenerateRequest{Prompt: "Once upon a time", Params: &pb.Params{IgnoreEos: proto.Bool(true)}}
	call, err := e.router.Generate(ctx, endless)
	for err == nil {
		var response *pb.GenerateResponse
		if response, err = call.Recv(); response.GetToken() != nil {
			cancel()
		}
	}
	if status.Code(err) != codes.Canceled {
		return err
	}
	fmt.Println("cancelled")
	return nil
}

func (e *example) handleError(ctx context.Context) error {
	_, err := e.router.GenerateOnce(ctx, &pb.GenerateRequest{Model: "no-such-model", Messages: e.messages})
	if status.Code(err) != codes.NotFound {
		return err
	}
	fmt.Println("not found:", status.Convert(err).Message())
	return nil
}

func (e *example) saveAndRestore(ctx context.Context) error {
	download, err := e.router.SaveState(ctx, &pb.SaveStateRequest{Session: session})
	if err != nil {
		return err
	}
	var chunks [][]byte
	for {
		chunk, err := download.Recv()
		if err == io.EOF {
			break
		}
		if err != nil {
			return err
		}
		chunks = append(chunks, chunk.Data)
	}

	target := &pb.ClearStateRequest_Session{Session: session}
	if _, err := e.router.ClearState(ctx, &pb.ClearStateRequest{Target: target}); err != nil {
		return err
	}

	upload, err := e.router.RestoreState(ctx)
	if err != nil {
		return err
	}
	for _, data := range chunks {
		if upload.Send(&pb.RestoreStateRequest{Session: session, Data: data}) != nil {
			break // CloseAndRecv has the cause.
		}
	}
	restored, err := upload.CloseAndRecv()
	if err != nil {
		return err
	}
	fmt.Printf("restored: %d tokens\n", restored.Tokens)
	return nil
}

func (e *example) goOn(ctx context.Context) error {
	reply, err := e.router.GenerateOnce(ctx, e.ask("And of Italy?"))
	if err != nil {
		return err
	}
	fmt.Printf("%s\nreused: %d tokens\n", reply.Result.Text, reply.Result.Usage.ReusedTokens)
	return nil
}
